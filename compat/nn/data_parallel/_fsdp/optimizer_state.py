"""Optimizer state between its sharded form and the dict of `gather_full_optim_state_dict()`.

In that dict a global id is a parameter of the plain model, and a local id is a wrapper that owns parameters.
"""

import copy
import itertools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from compat.checkpoint.errors import CheckpointError
from compat.checkpoint.layouts.gathered import gathered_entries, is_gathered
from compat.checkpoint.layouts.optimizer import Entry, entries, settings
from compat.nn._containers import tensors_in
from compat.nn.data_parallel._fsdp.errors import DoesNotFitError, NotGatherableError
from compat.nn.data_parallel._fsdp.groups import Groups
from compat.nn.data_parallel._fsdp.shards import Shard, cut

_SAME_WRAPPING = "Wrap the model as it was wrapped when saving, or convert with `python -m compat.migrate convert`."


@dataclass(frozen=True, eq=False)
class Owner:
    """A wrapper that owns parameters."""

    name: str
    shards: Sequence[Shard]
    groups: Groups
    is_expert: bool

    @property
    def shard(self) -> Shard:
        return self.shards[0]


def gather(
    optimizer: Any, owners: Sequence[Owner], parameters: Sequence[nn.Parameter], root: Groups
) -> dict[str, Any] | None:
    """The gathered dict on the first rank of `root`, and None on the others."""
    saved = optimizer.state_dict()
    try:
        _check_one_shard_each(owners)
        held = _entries_by_owner(optimizer, saved, owners, parameters)
        outline: Any = [_outline(owner, held.get(owner, {})) for owner in owners]
    except CheckpointError as error:
        outline = error
    _agree(outline, owners, root)

    state: dict[int, Entry] = {}
    local_ids: dict[int, int | None] = {}
    held_ids: list[int] = []
    for local_id, (owner, ids) in enumerate(zip(owners, _global_ids(owners), strict=True)):
        entry = held.get(owner)
        local_ids.update(dict.fromkeys(ids, local_id if entry else None))
        if owner in held:
            held_ids += ids
        if entry and (members := _gather_entry(owner, entry)) and root.rank == 0:
            state.update(zip(ids, members, strict=True))
    if root.rank != 0:
        return None
    return {
        **{key: value for key, value in saved.items() if key not in ("state", "param_groups")},
        "param_groups": [{**copy.deepcopy(settings(saved["param_groups"][0])), "params": held_ids}],
        "state": state,
        "param_id_map": local_ids,
        "uncollected_local_ids": [i for i, owner in enumerate(owners) if owner.is_expert and held.get(owner)],
    }


def shard(gathered: Mapping[str, Any], owners: Sequence[Owner], parameters: Sequence[nn.Parameter]) -> dict[str, Any]:
    """This rank's part of a gathered dict, as a state dict for its optimizer."""
    if not isinstance(gathered, Mapping) or not is_gathered(gathered):
        raise DoesNotFitError(
            "this is not a result of gather_full_optim_state_dict()",
            advice="Every rank needs the dict that rank 0 got. A rank's own optimizer state is loaded as it is.",
        )
    _check_one_shard_each(owners)
    ids_of = dict(zip(owners, _global_ids(owners), strict=True))
    _check_wrapping(gathered["param_id_map"], ids_of)
    members = gathered_entries(_with_own_scalars(gathered, ids_of), torch.equal)
    listed = set(gathered["param_groups"][0]["params"])
    held = [owner for owner in _in_model_order(owners, parameters) if ids_of[owner][0] in listed]
    scalars = _scalar_keys(gathered["state"])
    state = {}
    for index, owner in enumerate(held):
        state[index] = _shard_entry(owner, [members[global_id] for global_id in ids_of[owner]], scalars)
    if gathered.get("uncollected_local_ids") and any(owner.groups.rank != 0 for owner in owners):
        warnings.warn("the gathered state has only rank 0's experts, and this rank gets their state", stacklevel=3)
    return {
        **{key: value for key, value in gathered.items() if key not in ("param_id_map", "uncollected_local_ids")},
        "state": {index: entry for index, entry in state.items() if entry},
        "param_groups": [{**copy.deepcopy(settings(gathered["param_groups"][0])), "params": list(state)}],
    }


def _scalar_keys(state: Mapping[int, Entry]) -> set[str]:
    """The keys of scalars, told by their form in the dict, because the moments of a 0-dim parameter are 0-dim too."""
    keys = {"step"}
    for entry in state.values():
        keys.update(key for key, value in entry.items() if isinstance(value, list))
    return keys


def _global_ids(owners: Sequence[Owner]) -> list[range]:
    """The global ids of each owner's parameters."""
    stops = itertools.accumulate((len(owner.shard.packing.shapes) for owner in owners), initial=0)
    return [range(start, stop) for start, stop in itertools.pairwise(stops)]


def _in_model_order(owners: Sequence[Owner], parameters: Sequence[nn.Parameter]) -> list[Owner]:
    positions = {parameter: position for position, parameter in enumerate(parameters)}
    return sorted(owners, key=lambda owner: positions[owner.shard.parameter])


def _check_one_shard_each(owners: Sequence[Owner]) -> None:
    for owner in owners:
        if len(owner.shards) > 1:
            raise NotGatherableError(
                f"gathered optimizer state needs flatten_parameters=True, and {owner.name} has several parameters"
            )


def _entries_by_owner(
    optimizer: Any, saved: Mapping[str, Any], owners: Sequence[Owner], parameters: Sequence[nn.Parameter]
) -> dict[Owner, Entry]:
    """The state of each wrapper that the optimizer holds."""
    if len(saved["param_groups"]) != 1:
        raise NotGatherableError("gathered optimizer state cannot hold more than one parameter group")
    states = entries(saved)
    by_parameter = {owner.shard.parameter: owner for owner in owners}
    held: list[Owner | None] = []
    for group in getattr(optimizer, "param_groups", []):
        held += map(by_parameter.get, group["params"])
    if len(held) == len(states) and None not in held:
        return {owner: entry for owner, entry in zip(held, states, strict=True) if owner is not None}
    # A framework's optimizer may step copies of the shards, in the model's order and perhaps without the frozen ones.
    ordered = _in_model_order(owners, parameters)
    for candidates in (ordered, [owner for owner in ordered if owner.shard.parameter.requires_grad]):
        if len(candidates) == len(states) and not any(held):
            return dict(zip(candidates, states, strict=True))
    raise DoesNotFitError(
        f"the optimizer's {len(states)} parameters are not the {len(owners)} shards of this model",
        advice="Build the optimizer from the parameters of the outermost wrapper, and gather through that wrapper.",
    )


def _is_elementwise(key: str, value: Any, shape: torch.Size) -> bool:
    return isinstance(value, torch.Tensor) and value.shape == shape and key != "step"


def _outline(owner: Owner, entry: Entry) -> dict[str, Any]:
    """For each key, the kind of tensor that this rank is about to send, or the plain value that it does not send."""
    outline: dict[str, Any] = {}
    for key, value in entry.items():
        if not isinstance(value, torch.Tensor):
            fits = not tensors_in(value)
            outline[key] = repr(value)
        else:
            fits = value.shape in ((), owner.shard.parameter.shape) or key == "step"
            outline[key] = repr(value.item()) if _is_usual_step(key, value) else (value.dtype, value.shape)
        if not fits:
            raise NotGatherableError(
                f"{key!r} of {owner.name} describes the shard as a whole. "
                "Only scalars and state with a value for each element can be gathered",
                advice="Save each rank's optimizer.state_dict().",
            )
    return outline


def _agree(outline: Any, owners: Sequence[Owner], root: Groups) -> None:
    """Compare the ranks' outlines before any tensor moves, so that all raise together and none is left waiting."""
    outlines = root.all_gather_object(outline)
    for error in outlines:
        if isinstance(error, CheckpointError):
            raise error
    for owner, copies in zip(owners, zip(*outlines, strict=True), strict=True):
        if owner.groups.size == 1:
            continue
        for key in sorted(set().union(*copies)):
            values = {entry.get(key) for entry in copies}
            if len(values) > 1 and key != "step" and all(isinstance(value, str) for value in values):
                warnings.warn(f"{key!r} of {owner.name} differs between the ranks, and rank 0's is kept", stacklevel=4)
            elif len(values) > 1:
                raise DoesNotFitError(
                    f"the ranks hold different optimizer state for {owner.name}, under {key!r}",
                    advice="Every rank must take the same steps, and load the same checkpoint.",
                )


def _gather_entry(owner: Owner, entry: Entry) -> list[Entry] | None:
    """The state of each of a wrapper's parameters, on the first rank of its group."""
    shard = owner.shard
    members: list[Entry] = [{} for _ in shard.packing.shapes]
    rows = {}
    for key in sorted(entry):  # in the same order on every rank
        if isinstance(entry[key], torch.Tensor) and not _is_usual_step(key, entry[key]):
            rows[key] = owner.groups.gather_on_first(entry[key])
    if owner.groups.rank != 0:
        return None
    for key, value in entry.items():
        gathered = rows.get(key)
        if gathered is None:
            for member in members:
                member[key] = value.item() if isinstance(value, torch.Tensor) else copy.deepcopy(value)
        elif _is_elementwise(key, value, shard.parameter.shape):
            whole = gathered.view(-1)
            pieces = shard.packing.split(whole) if shard.flattener else [whole[: shard.numel]]
            for member, piece in zip(members, pieces, strict=True):
                member[key] = piece
        else:
            members[-1][key] = [row.reshape(()).clone() for row in gathered]
    return members


def _is_usual_step(key: str, value: torch.Tensor) -> bool:
    """Whether this becomes the format's Python float. A step of another dtype keeps it, as other scalars do."""
    return key == "step" and value.dtype == torch.float32


def _check_wrapping(local_ids: Mapping[int, int | None], ids_of: Mapping[Owner, range]) -> None:
    """Refuse state that was gathered from a model with other parameters or other wrappers."""
    count = sum(len(ids) for ids in ids_of.values())
    if sorted(local_ids) != list(range(count)):
        cause = f"the optimizer state is for {len(local_ids)} parameters, and the model has {count}"
        raise DoesNotFitError(cause, advice=_SAME_WRAPPING)
    has_state = {}
    for local_id, (owner, ids) in enumerate(ids_of.items()):
        saved_ids = {local_ids[index] for index in ids}
        if saved_ids not in ({local_id}, {None}):
            cause = f"the optimizer state divides the parameters otherwise than the model does, from {owner.name} on"
            raise DoesNotFitError(cause, advice=_SAME_WRAPPING)
        has_state[owner] = saved_ids != {None}
    # fairscale files state one wrapper too early for each frozen one that was left out of the optimizer.
    trainable = [owner for owner in ids_of if owner.shard.parameter.requires_grad]
    frozen_with_state = [owner for owner in ids_of if owner not in trainable and has_state[owner]]
    if frozen_with_state and trainable and not has_state[trainable[-1]]:
        raise DoesNotFitError(
            f"{frozen_with_state[0].name} is frozen and has optimizer state, while {trainable[-1].name} trains and has "
            "none. fairscale misfiles the state of an optimizer that leaves out frozen parameters",
            advice="Resume from each rank's own optimizer state. If this state is right, shard it before you freeze.",
        )


def _with_own_scalars(gathered: Mapping[str, Any], ids_of: Mapping[Owner, range]) -> dict[str, Any]:
    """The dict with only this rank's copy of each scalar, if it is from this world size. Otherwise all stay."""
    state = {}
    for owner, ids in ids_of.items():
        for index in ids:
            state[index] = entry = dict(gathered["state"].get(index) or {})
            for key, copies in entry.items():
                if isinstance(copies, list) and len(copies) == owner.groups.size and torch.is_tensor(copies[0]):
                    entry[key] = [copies[owner.groups.rank]]
    return {**gathered, "state": state}


def _shard_entry(owner: Owner, members: Sequence[Entry], scalars: set[str]) -> Entry:
    """This rank's state for a wrapper's shard, from the state of each of its parameters."""
    shard, groups = owner.shard, owner.groups
    entry: Entry = {}
    for key in dict.fromkeys(itertools.chain(*members)):
        values = [member.get(key) for member in members]
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        if key == "step" and isinstance(values[-1], float):
            entry[key] = torch.tensor(values[-1], dtype=torch.float32)
        elif not tensors or key in scalars:
            entry[key] = copy.deepcopy(values[-1])
        else:
            _check_shapes(owner, key, values)
            entry[key] = cut(tensors, groups.size, groups.rank).view(shard.parameter.shape)
    return entry


def _check_shapes(owner: Owner, key: str, values: Sequence[Any]) -> None:
    packing = owner.shard.packing
    for value, shape, slot in zip(values, packing.shapes, packing.owners, strict=True):
        allowed = [shape] if owner.shard.flattener else [shape, (shape.numel(),)]
        if not isinstance(value, torch.Tensor) or value.shape not in allowed:
            problem = f"has shape {list(value.shape)}" if isinstance(value, torch.Tensor) else "is missing"
            cause = f"{key!r} for {slot.name} in {owner.name} {problem}, and the parameter has shape {list(shape)}"
            raise DoesNotFitError(cause, advice=_SAME_WRAPPING)
