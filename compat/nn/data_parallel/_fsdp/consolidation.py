"""Joining local state dicts that are in memory."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from compat.checkpoint.combining.fsdp_shards import Held, Placed, misplaced_rank
from compat.checkpoint.errors import listing
from compat.checkpoint.layouts.fsdp import Layout, Unit, parse_metadata, shard_size
from compat.checkpoint.layouts.names import EXTRA_STATE
from compat.checkpoint.tensors.lazy import InMemory
from compat.nn.data_parallel._fsdp.errors import DoesNotFitError, MissingKeyError

State = Mapping[str, Any]


def consolidate(states: Sequence[State], metadata: Sequence[State], *, buffers: bool, strict: bool) -> dict[str, Any]:
    """The plain model's state dict, from every rank's local state dict and metadata."""
    if not states or len(states) != len(metadata):
        raise ValueError("consolidate_shard_weights needs one state dict and one metadata dict for each rank")
    layouts = list(map(parse_metadata, metadata, states))
    layout = layouts[0]
    if any(other.members_by_key != layout.members_by_key for other in layouts):
        raise DoesNotFitError("the ranks' metadata describe different models", advice="Pass the files of one run.")
    whole = _parameters(states, layouts, strict)
    saved_buffers = [name for name in layout.buffer_names if name in states[0]]  # some are not persistent
    if buffers:
        whole.update({name: states[0][name] for name in saved_buffers})
    _add_other_keys(whole, states, layout, saved_buffers)
    return whole


def _parameters(states: Sequence[State], layouts: list[Layout], strict: bool) -> dict[str, Any]:
    """The whole parameters by name, under every name of a tie that the metadata records."""
    wrappers = layouts[0].wrappers
    experts: set[str] = set()
    for wrapper in wrappers:
        if wrapper.expert:
            experts.update(unit.key for unit in wrapper.units)
    whole: dict[str, Any] = {}
    for copies in zip(*(layout.units for layout in layouts), strict=True):
        unit = copies[0]
        absent = [rank for rank, state in enumerate(states) if unit.key not in state]
        if absent and (strict or len(absent) < len(states)):
            raise MissingKeyError(f"{unit.key} is missing from the state dict of rank {listing(absent)}")
        if not absent:
            shards = [state[unit.key] for state in states]
            placed = Placed(unit, _how_held(copies, shards, is_expert=unit.key in experts, strict=strict))
            members = placed.unflatten(list(map(InMemory.of_tensor, shards)))
            whole.update({name: member.read().to(shards[0].device) for name, member in members.items()})
    for wrapper in wrappers:
        whole.update({alias: whole[owner] for owner, alias in wrapper.ties if owner in whole})
    return whole


def _add_other_keys(whole: dict[str, Any], states: Sequence[State], layout: Layout, buffers: list[str]) -> None:
    """Add what the metadata omits: ties of unflattened parameters, second names of buffers, and extra state."""
    shapes = {unit.key: whole[unit.key].shape for unit in layout.units if unit.key in whole}
    shapes |= {name: states[0][name].shape for name in buffers}
    known = {*(unit.key for unit in layout.units), *buffers}
    for key in [key for key in states[0] if key not in known]:
        twins = [name for name in shapes if _same_on_all_ranks(states, key, name)]
        if len({shapes[name] for name in twins}) == 1:
            if twins[0] in whole:
                whole[key] = whole[twins[0]]
        elif key.endswith(EXTRA_STATE):
            whole[key] = states[0][key]
        else:
            warnings.warn(f"{key} is left out, because the shard metadata does not describe it", stacklevel=4)


def _how_held(copies: Sequence[Unit], shards: list[torch.Tensor], *, is_expert: bool, strict: bool) -> Held:
    """Whether the ranks hold shards of a unit or whole copies. Anything else is refused."""
    unit, world_size = copies[0], len(shards)
    if len({shard.dtype for shard in shards}) > 1:
        raise DoesNotFitError(f"the shards of {unit.key} have different dtypes", advice="Pass the files of one run.")
    sizes = {shard.numel() for shard in shards}
    is_in_order = misplaced_rank(unit, [copy.padding for copy in copies]) is None
    if is_in_order and sizes == {shard_size(unit.numel, world_size)}:
        return Held.SHARDED
    if sizes != {unit.numel}:
        raise DoesNotFitError(
            f"the shards of {unit.key} are not those of ranks 0 to {world_size - 1} of a run on {world_size} ranks",
            advice="Pass the state dict and the metadata of every rank, in rank order.",
        )
    # Whole on every rank: an expert, or a frozen unit that fairscale saved while it was gathered.
    if not all(torch.equal(shards[0].reshape(-1), shard.reshape(-1)) for shard in shards):
        cause = f"{unit.key} is {'an expert' if is_expert else 'whole'}, with other values on each rank"
        if strict:
            raise DoesNotFitError(cause, advice="One state dict cannot hold them all. strict=False keeps rank 0's.")
        warnings.warn(f"{cause}. Only rank 0's are kept.", stacklevel=5)
    return Held.COPIED


def _same_on_all_ranks(states: Sequence[State], key: str, other: str) -> bool:
    return all(torch.is_tensor(state.get(key)) and torch.equal(state[key], state[other]) for state in states)
