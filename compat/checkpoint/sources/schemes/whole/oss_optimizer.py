"""State that is cut by whole parameters, or not at all: OSS, and plain torch optimizers."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from compat.checkpoint.combining.ranked import Ranked, first_difference, require_distinct
from compat.checkpoint.contents.advice import ONE_SAVE, ask_for_model
from compat.checkpoint.contents.checkpoint import Checkpoint, OptimizerState, step_of
from compat.checkpoint.descriptions.plain_model import PlainModel
from compat.checkpoint.errors import AmbiguousError, MismatchError, MissingError, blaming, listing
from compat.checkpoint.layouts import oss
from compat.checkpoint.layouts.fsdp import Member
from compat.checkpoint.layouts.optimizer import Entry, entries, state_fits, state_shape
from compat.checkpoint.options import option
from compat.checkpoint.plumbing.quantities import counted
from compat.checkpoint.sources.saved.same_save import require_same_step
from compat.checkpoint.sources.saved.saved_optimizer import SavedOptimizer, groups_of
from compat.checkpoint.sources.schemes import parameters
from compat.checkpoint.sources.schemes.matching import Undecided, only_pairing
from compat.checkpoint.sources.schemes.whole.oss_replay import replay
from compat.checkpoint.stores import Location
from compat.checkpoint.tensors.lazy import LazyTensor


def merge_files(checkpoint: Checkpoint, saved: Ranked[SavedOptimizer], same_step: bool) -> dict[str, Any]:
    """Merge files in which each rank saved its inner optimizer. `same_step` says that the files' own counters agree."""
    saved.require_complete()
    if len({len(rank.plain["param_groups"]) for rank in saved.values}) == 1:
        saved.require_same(
            lambda rank: dict(enumerate(group.settings for group in groups_of(rank.plain))), _group_difference
        )
    if not same_step:
        require_same_step(saved)
    require_distinct(saved.map(_arrays).where(bool), checkpoint.findings)

    held = [entry for rank in saved.values for entry in rank.entries]
    listed = checkpoint.model.groups if checkpoint.model else None
    lacking = sum(map(len, listed)) > len(held) if listed else bool(uncovered(checkpoint, held))
    if lacking:  # any first few ranks are a sound partition by themselves, so only this shows a missing last one
        raise MissingError(
            f"rank {saved.numbers[-1] + 1} seems to be missing: the {len(saved)} files have optimizer state for only "
            f"{len(held)} of the model's parameters",
            file=saved.files[-1],
            advice=f"Put every rank's file beside this one. Or: {ask_for_model(checkpoint)}",
        )
    generation = 4 if len({len(rank.plain["param_groups"]) for rank in saved.values}) == 1 else 1
    return merge_ranks(checkpoint, [rank.plain for rank in saved.values], generation, saved.files[0], are_files=True)


def _arrays(saved: SavedOptimizer) -> list[LazyTensor]:
    """The tensors of a rank's state that have dimensions."""
    values = [value for entry in saved.entries for value in entry.values()]
    return [value for value in values if isinstance(value, LazyTensor) and value.shape]


def _group_difference(odd: dict, usual: dict) -> str:
    index = next(index for index in usual if odd[index] != usual[index])
    return f"in group {index}, {first_difference(odd[index], usual[index])}"


def merge_ranks(
    checkpoint: Checkpoint, ranks: list[dict[str, Any]], generation: int, file: Location, are_files: bool = False
) -> dict[str, Any]:
    """A plain optimizer's state dict, from those of all ranks."""
    held = [entry for saved in ranks for entry in entries(saved)]
    groups = _groups_from_model(checkpoint, ranks, len(held))
    if groups is not None:
        with blaming(file):
            try:
                return oss.merge_for(ranks, groups, old=generation < 3)
            except MismatchError:
                if checkpoint.model is not None and checkpoint.model.groups is not None:
                    raise
    if generation > 1 and not any(held):
        return _merged_without_state(ranks)
    possible = _replayed(checkpoint, ranks, held, generation, file)
    if not possible:
        cause = f"the optimizer state of the {len(ranks)} ranks is not what OSS's partition gives"
        raise MismatchError(
            cause, file=file, advice=f"{ONE_SAVE} Check the order of the ranks. {ask_for_model(checkpoint)}"
        )
    # Files can be misnamed, and the ranks of a consolidated dict cannot.
    if len(possible) > 1 or (are_files and checkpoint.weights):
        possible = [merged for merged in possible if _is_in_model_order(checkpoint, merged)]
    if len(possible) != 1:
        raise _unknown_sizes(checkpoint, file)
    return possible[0]


def _merged_without_state(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    """Without state, only the sizes of the groups matter, and any order of the ranks gives the same."""
    owners = []
    for group_by_rank in zip(*(saved["param_groups"] for saved in ranks), strict=True):
        owners.append([rank for rank, group in enumerate(group_by_rank) for _ in group["params"]])
    return oss.merge_ranks(ranks, owners) or {}


def _unknown_sizes(checkpoint: Checkpoint, file: Location) -> AmbiguousError:
    cause = (
        "the ranks' optimizer state can be put in order in more than one way: sizes are lacking, or ranks are misnamed"
    )
    return AmbiguousError(cause, file=file, advice=ask_for_model(checkpoint))


def _groups_from_model(
    checkpoint: Checkpoint, ranks: list[dict[str, Any]], count: int
) -> list[list[oss.Parameter]] | None:
    """The optimizer's groups as the user's model shows them, if it does. `count` is the number of ids."""
    model = checkpoint.model
    if model is None:
        return None
    listed = model.groups
    if listed is None and all(len(saved["param_groups"]) <= 1 for saved in ranks):
        trainable = [name for name in model.owners if model.parameters[name].trainable]
        listed = next(([names] for names in (model.owners, trainable) if len(names) == count), None)
    return [as_oss_parameters(model, group) for group in listed] if listed else None


def as_oss_parameters(model: PlainModel, names: list[str]) -> list[oss.Parameter]:
    """What OSS's partition needs to know of these parameters."""
    return [oss.Parameter(model.parameters[name].shape, model.parameters[name].trainable) for name in names]


def _replayed(
    checkpoint: Checkpoint, ranks: list[dict[str, Any]], held: list[Entry], generation: int, file: Location
) -> list[dict[str, Any]]:
    """Every distinct merged state dict that OSS's partition allows for these ranks."""
    sizes = Counter(candidate.member.numel for candidate in parameters.once_each(parameters.candidates(checkpoint)))
    spare = sizes - Counter(math.prod(shape) for shape in map(state_shape, held) if shape is not None)
    distinct: dict[tuple, dict[str, Any]] = {}
    try:
        for owners in replay(ranks, spare, generation):
            if merged := oss.merge_ranks(ranks, owners):
                flat = [rank for group in owners for rank in group]
                distinct[tuple((position, flat[position]) for position in merged["state"])] = merged
    except Undecided:
        raise _unknown_sizes(checkpoint, file) from None
    return list(distinct.values())


def _is_in_model_order(checkpoint: Checkpoint, merged: dict[str, Any]) -> bool:
    try:
        return _pairing(_positional(merged), parameters.once_each(parameters.candidates(checkpoint))) is not None
    except Undecided:
        return True


def _positional(saved: dict[str, Any]) -> OptimizerState:
    return OptimizerState(groups_of(saved), entries(saved), positional=True)


def _pairing(optimizer: OptimizerState, candidates: Sequence[parameters.Candidate]) -> list[Member] | None:
    members = [candidate.member for candidate in candidates]
    shapes = optimizer.by_group([state_shape(entry) for entry in optimizer.entries])
    return only_pairing(shapes, members, lambda shape, member: shape in (None, member.shape))


def by_position(checkpoint: Checkpoint, saved: dict[str, Any], file: Location, is_alone: bool) -> OptimizerState:
    """Take state by position, which only a model can name. `is_alone` says that the file has no other model."""
    optimizer, model = _positional(saved), checkpoint.model
    if model is not None and model.groups is not None:
        listed = [name for group in model.groups for name in group]
        sizes = [group.size for group in optimizer.groups]
        pairs = zip(listed, optimizer.entries, strict=False)
        misfits = [name for name, entry in pairs if not state_fits(entry, model.parameters[name].shape)]
        if sizes == list(map(len, model.groups)) and not misfits:
            optimizer.names = listed
            members = [Member(name, model.parameters[name].shape) for name in listed]
            _assume_order(checkpoint, members, "the order of the optimizer that was given")
        elif model.must_match:
            if sizes == list(map(len, model.groups)):
                problem = f"the state for {misfits[0]} has another shape"
            else:
                problem = f"its groups have {sizes} parameters, and the model's {list(map(len, model.groups))}"
            raise MismatchError(
                f"is not the optimizer from {option('model')}: {problem}", file=file, advice=ask_for_model(checkpoint)
            )
        return optimizer
    if model is not None:
        optimizer.names = names_from_order(checkpoint, optimizer)
    if optimizer.names is None and checkpoint.weights:
        _compare_with_weights(checkpoint, optimizer, file, is_alone)
    steps = sorted(set(filter(None, map(step_of, optimizer.entries))))
    if len(steps) > 1:
        checkpoint.findings.notice(
            f"The parameters are at different steps ({listing(f'{step:g}' for step in steps)}). Some were trained "
            "less, or the run saved without consolidating again, and the optimizer state is older than the weights."
        )
    return optimizer


def names_from_order(checkpoint: Checkpoint, optimizer: OptimizerState) -> list[str] | None:
    """The names of state by position, if it fits the parameters in their order in exactly one way."""
    candidates = parameters.once_each(parameters.candidates(checkpoint))
    for optimized in (candidates, parameters.not_frozen(candidates, checkpoint.model)):
        try:
            if len(optimized) == len(optimizer.entries) and (members := _pairing(optimizer, optimized)) is not None:
                _assume_order(checkpoint, members, "the model's order")
                return [member.name for member in members]
        except Undecided:
            return None
    return None


def _assume_order(checkpoint: Checkpoint, members: list[Member], order: str) -> None:
    if len({member.shape for member in members}) < len(members):
        checkpoint.findings.assume(
            f"The optimizer state has positions and no names, so parameters of equal shape are taken in {order}."
        )


def _compare_with_weights(checkpoint: Checkpoint, optimizer: OptimizerState, file: Location, is_alone: bool) -> None:
    shapes = Counter(filter(None, map(state_shape, optimizer.entries)))
    if surplus := shapes - Counter(tensor.shape for tensor in checkpoint.weights.values()):
        problem = f"optimizer state of shape {list(next(iter(surplus)))}, and the weights have no such parameter left"
        if not is_alone:
            raise MismatchError(
                f"has {problem}", file=file, advice=f"Check that it is this model's. {ask_for_model(checkpoint)}"
            )
        checkpoint.findings.notice(f"The file has {problem}. The state is kept by position, as it is.")
    elif uncovered(checkpoint, optimizer.entries):
        checkpoint.findings.notice(
            f"The optimizer has {counted(len(optimizer.entries), 'parameter')}, fewer than the model. Its state is "
            "kept by position: load it into an optimizer over the same ones. If the script saved OSS's inner `.optim` "
            f"on one rank, this is only that rank's share, which {option('model')} with the optimizer would show."
        )


def uncovered(checkpoint: Checkpoint, held: list[Entry]) -> int:
    """The least number of the model's trained parameters that have no id."""
    trained = parameters.not_frozen(parameters.once_each(parameters.candidates(checkpoint)), checkpoint.model)
    wanted = Counter(candidate.member.shape for candidate in trained if candidate.doubt is None)
    shapes = list(map(state_shape, held))
    return max((wanted - Counter(shape for shape in shapes if shape is not None)).total() - shapes.count(None), 0)
