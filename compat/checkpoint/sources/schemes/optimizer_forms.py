"""Tell which form saved optimizer state has, and read it. Its keys do not tell: the state dicts of OSS, of its ranks,
of FSDP's ranks and of plain torch look alike.

`read_optimizer` tries each function of `_FORMS`, at the end of this file, in turn.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from compat.checkpoint.combining.fsdp_shards import Held, Placed
from compat.checkpoint.combining.ranked import Ranked
from compat.checkpoint.contents.advice import ONE_SAVE, ask_for_model, or_weights_only
from compat.checkpoint.contents.checkpoint import (
    Checkpoint,
    OptimizerForm,
    OptimizerOrigin,
    OptimizerState,
    WeightsForm,
)
from compat.checkpoint.errors import AmbiguousError, MismatchError
from compat.checkpoint.layouts import names
from compat.checkpoint.layouts.fsdp import Layout, Unit
from compat.checkpoint.layouts.optimizer import parameter_ids, state_shape
from compat.checkpoint.options import option
from compat.checkpoint.plumbing.quantities import counted
from compat.checkpoint.policy import assumptions
from compat.checkpoint.sources.saved.envelope import Weights
from compat.checkpoint.sources.saved.saved_optimizer import SavedOptimizer, groups_of
from compat.checkpoint.sources.schemes import parameters
from compat.checkpoint.sources.schemes.fsdp import optimizer as fsdp_optimizer
from compat.checkpoint.sources.schemes.fsdp import unit_ids, world_size, wrapping
from compat.checkpoint.sources.schemes.fsdp.gathered_optimizer import name_gathered
from compat.checkpoint.sources.schemes.matching import Undecided, only_pairing
from compat.checkpoint.sources.schemes.torch_fsdp import local_optimizer
from compat.checkpoint.sources.schemes.torch_fsdp import optimizer as torch_fsdp_optimizer
from compat.checkpoint.sources.schemes.torch_fsdp import weights as torch_fsdp_weights
from compat.checkpoint.sources.schemes.whole import expert_optimizer, oss_optimizer
from compat.checkpoint.sources.schemes.whole.oss_share import is_one_ranks_share
from compat.checkpoint.tensors.compare import known_to_differ, same_value
from compat.checkpoint.tensors.lazy import LazyTensor


@dataclass
class Surroundings:
    """What the weights' files show."""

    units: list[Placed] | None  # of weights that were shards or flat
    layout: Layout | None
    wrappers: list[str]
    ranks: Ranked
    is_alone: bool  # the state is in the weights' file, which has no other model
    same_step: bool  # the files have counters, and those agree
    experts: expert_optimizer.ExpertNames


Saved = Ranked[SavedOptimizer]


class ReadOptimizer(NamedTuple):
    """The optimizer state that was read, and the form that the files had it in."""

    state: OptimizerState | None  # None if the files never held all of it
    origin: OptimizerOrigin


def read_optimizer(checkpoint: Checkpoint, saved: Saved, around: Surroundings) -> ReadOptimizer:
    """Read the ranks' state as one plain optimizer's, for a checkpoint that has its weights."""
    for read_form in _FORMS:
        if (outcome := read_form(checkpoint, saved, around)) is not None:
            return outcome
    return _of_whole_parameters(checkpoint, saved, around)


def _of_torch_fsdp(checkpoint: Checkpoint, saved: Saved, around: Surroundings) -> ReadOptimizer | None:
    """State in torch's sharded tensors, or beside weights that are in them."""
    has_pieces = any(map(torch_fsdp_optimizer.pieces_of, saved.values))
    is_beside_pieces = any(map(torch_fsdp_weights.has_pieces, around.ranks.values[:1]))
    is_beside_rows = checkpoint.origin.weights_form is WeightsForm.ROW_SLICES
    if not (has_pieces or is_beside_pieces or is_beside_rows):
        return None
    saved = torch_fsdp_optimizer.as_one_optimizer(saved, checkpoint.findings)
    if has_pieces:
        saved = torch_fsdp_optimizer.with_pieces_joined(saved, checkpoint.findings)
    is_keyed_by_name = any(isinstance(key, str) for key in parameter_ids(saved.first.plain))
    if not has_pieces and not is_keyed_by_name:
        join = local_optimizer.join_stretches if is_beside_rows else local_optimizer.join_ranks
        state = join(checkpoint, saved, around.ranks)
        return ReadOptimizer(state, OptimizerOrigin(OptimizerForm.FSDP_SHARDS))
    if (named := _by_name(checkpoint, saved, around)) is not None and named.state is not None:
        weights = around.ranks.first if around.ranks.values else Weights({})
        return ReadOptimizer(torch_fsdp_optimizer.in_the_models_order(checkpoint, named.state, weights), named.origin)
    if is_keyed_by_name:
        cause = "has optimizer state under names or in shapes that the weights do not have"
        raise MismatchError(cause, file=saved.files[0], advice=f"Check that it is this model's. {or_weights_only()}")
    state = oss_optimizer.by_position(checkpoint, saved.first.plain, saved.files[0], around.is_alone)
    return ReadOptimizer(state, OptimizerOrigin(OptimizerForm.BY_POSITION))


def _with_experts(checkpoint: Checkpoint, saved: Saved, around: Surroundings) -> ReadOptimizer | None:
    """Each rank's whole state, in any of the forms below, for a model of which it held only some experts."""
    if not around.experts or around.units is not None:
        return None
    local = expert_optimizer.as_one_rank_had_it(checkpoint, around.experts)
    if saved.first.wrapper_of is None and _is_flat(local, saved, around):
        return None
    alone = replace(around, experts={})
    outcomes = saved.map(lambda rank_state: read_optimizer(local, _by_itself(rank_state, saved), alone))
    states = outcomes.map(lambda outcome: _named(local, outcome.state))
    if all(states.values):
        named: Ranked[Any] = states
        return ReadOptimizer(expert_optimizer.join_ranks(checkpoint, named, around.experts), outcomes.first.origin)
    if len(saved) == 1 and outcomes.first.state is None:
        return outcomes.first
    cause = "has optimizer state without names, so it is not clear which of it is each expert's"
    raise AmbiguousError(cause, file=saved.files[0], advice=ask_for_model(checkpoint))


def _by_itself(rank_state: SavedOptimizer, saved: Saved) -> Saved:
    """One rank's state as if it were the only one."""
    file = next(file for file, rank in zip(saved.files, saved.values, strict=True) if rank is rank_state)
    return Ranked([replace(rank_state, surplus=rank_state.plain_surplus)], [file], [0])


def _named(checkpoint: Checkpoint, state: OptimizerState | None) -> OptimizerState | None:
    """Give state by position the names of the parameters in their order. None if that is not certain."""
    if state is None or state.names is not None:
        return state
    listed = oss_optimizer.names_from_order(checkpoint, state)
    return None if listed is None else replace(state, names=listed)


def _gathered(checkpoint: Checkpoint, saved: Saved, around: Surroundings) -> ReadOptimizer | None:
    """The dict of `gather_full_optim_state_dict()`."""
    if saved.first.wrapper_of is None:
        return None
    _require_replicas(checkpoint, saved)
    state = name_gathered(checkpoint, saved.first, saved.files[0], around.layout, around.wrappers)
    return ReadOptimizer(state, OptimizerOrigin(OptimizerForm.GATHERED))


def _old_oss(checkpoint: Checkpoint, saved: Saved, around: Surroundings) -> ReadOptimizer | None:
    """OSS's consolidated dict of generations 1 to 3, which keeps the ranks apart."""
    first, file = saved.first, saved.files[0]
    if first.generation == 4:
        return None
    _require_replicas(checkpoint, saved)
    merged = oss_optimizer.merge_ranks(checkpoint, first.ranks, first.generation, file)
    if first.generation == 1:
        checkpoint.findings.notice("fairscale 0.0.1 did not save a scheduler's changes to the learning rate.")
    origin = OptimizerOrigin(OptimizerForm.OSS_CONSOLIDATED, len(first.ranks), first.generation)
    return ReadOptimizer(oss_optimizer.by_position(checkpoint, merged, file, around.is_alone), origin)


def _by_name(checkpoint: Checkpoint, saved: Saved, around: Surroundings) -> ReadOptimizer | None:
    """Whole state that carries the names of its parameters."""
    listed, first = _plain_names(checkpoint, saved), saved.first
    if listed is None:
        return None
    _require_replicas(checkpoint, saved)
    state = OptimizerState(groups_of(first.plain), first.entries, listed)
    state.positional = not isinstance(parameter_ids(first.plain)[0], str)
    return ReadOptimizer(state, OptimizerOrigin(OptimizerForm.BY_NAME))


def _never_held(checkpoint: Checkpoint, saved: Saved, hint: str = "") -> ReadOptimizer:
    """State that only rank 0's shard was saved, so that the output has no optimizer state."""
    if saved.numbers[0] != 0:
        raise saved.incomplete(saved.numbers[0] + 1)
    checkpoint.findings.notice(
        f"The optimizer state in {saved.files[0]} is only one rank's shard, and the other ranks' are not among the "
        f"files. The weights are whole; the output has no optimizer state.{hint}"
    )
    return ReadOptimizer(None, OptimizerOrigin(OptimizerForm.ONE_RANK_ONLY))


def _plain_names(checkpoint: Checkpoint, saved: Saved) -> list[str] | None:
    """Names that the state carries itself, if it is whole."""
    listed = saved.first.listed_names
    if listed is None or any(other.listed_names != listed for other in saved.values[1:]):
        return None
    listed = [names.unwrapped(name) for name in listed]
    for prefix in ("", *(f"{prefix}." for prefix in assumptions.WRAPPER_PREFIXES)):
        plain = [name.removeprefix(prefix) for name in listed]
        shapes = [checkpoint.weights[name].shape if name in checkpoint.weights else None for name in plain]
        pairs = zip(shapes, map(state_shape, saved.first.entries), strict=True)
        if not checkpoint.weights or all(shape is not None and held in (None, (), shape) for shape, held in pairs):
            return plain
    return None


def _is_cut_by_parameters(saved: Saved) -> bool:
    """Whether the ranks have different numbers of ids, as under OSS."""
    return len({len(rank.entries) for rank in saved.values}) > 1


def _beside_shards(checkpoint: Checkpoint, saved: Saved, around: Surroundings) -> ReadOptimizer | None:
    """Each rank's state for the units that its weights are in."""
    ranks, units = around.ranks, around.units
    if units is None or (len(ranks) == 1 and _is_cut_by_parameters(saved)):
        return None
    if len(saved) == 1 < len(ranks) and any(placed.held is not Held.COPIED for placed in units):
        return _never_held(checkpoint, saved)
    if len(saved) > 1 and saved.numbers != ranks.numbers:
        raise saved.incomplete(len(ranks), f" Or pass {option('weights_only')}.")
    return _joined(checkpoint, saved, unit_ids.units_by_id(checkpoint, saved, units), len(ranks))


def _joined(checkpoint: Checkpoint, saved: Saved, units: list[Placed], ranks: int) -> ReadOptimizer:
    form = OptimizerForm.FSDP_SHARDS if ranks > 1 else OptimizerForm.FLAT
    return ReadOptimizer(fsdp_optimizer.join_optimizer(checkpoint, saved, units), OptimizerOrigin(form))


def _is_flat(checkpoint: Checkpoint, saved: Saved, around: Surroundings) -> bool:
    """Shards are vectors of lengths that the weights lack. Unwrapped parameters keep their shapes beside them."""
    if not checkpoint.weights or _is_cut_by_parameters(saved):
        return False
    shapes = Counter(shape for shape in map(state_shape, saved.first.entries) if shape)
    is_all_1d = all(len(shape) == 1 for shape in shapes)
    odd = any(len(shape) == 1 for shape in shapes - Counter(tensor.shape for tensor in checkpoint.weights.values()))
    if around.wrappers or (around.layout and around.layout.units):
        return is_all_1d or odd
    return odd and (is_all_1d or oss_optimizer.uncovered(checkpoint, saved.first.entries) > 0)


def _beside_whole_weights(checkpoint: Checkpoint, saved: Saved, around: Surroundings) -> ReadOptimizer | None:
    """Flat state beside whole weights: each rank's or, from Lightning, transformers and ParlAI, only rank 0's."""
    if not _is_flat(checkpoint, saved, around):
        return None
    if len(saved) > 1:
        saved.require_complete()
    if around.layout is not None and around.layout.units:
        units = _units_from_layout(checkpoint, saved, around.layout, around.experts)
    else:
        try:
            units = unit_ids.units_of_whole_weights(checkpoint, saved, around.wrappers)
        except Undecided:
            units = None
    if units is not None:
        return _joined(checkpoint, saved, units, len(saved))
    if around.wrappers and local_optimizer.has_stretches(saved):  # torch's first FSDP, with `use_orig_params`
        saved = torch_fsdp_optimizer.as_one_optimizer(saved, checkpoint.findings)
        state = local_optimizer.join_stretches(checkpoint, saved, around.ranks)
        return ReadOptimizer(state, OptimizerOrigin(OptimizerForm.FSDP_SHARDS))
    if len(saved) == 1 and _is_too_small(checkpoint, saved.first):
        is_certain = around.wrappers or checkpoint.model is not None
        hint = "" if is_certain else f" If it is flat state of part of the model, pass {option('model')}."
        return _never_held(checkpoint, saved, hint)
    raise AmbiguousError(
        f"has flat optimizer state of {counted(len(saved), 'rank')}, which does not fit the weights in exactly one way",
        file=saved.files[0],
        advice="Check that no rank's file is missing, and add the files with local_metadata_dict(). "
        + ask_for_model(checkpoint),
    )


def _units_from_layout(
    checkpoint: Checkpoint, saved: Saved, layout: Layout, experts: expert_optimizer.ExpertNames
) -> list[Placed] | None:
    """The unit of each id, from the shard metadata beside whole weights."""
    units = [_placed(unit, wrapper.path, experts) for wrapper in layout.wrappers for unit in wrapper.units]
    units, sizes = unit_ids.in_parameters_order(checkpoint, units), unit_ids.state_sizes(saved.first)
    if len(saved) == 1 and not set(filter(None, sizes)) <= {placed.unit.numel for placed in units}:
        return None
    if len(sizes) == len(units) and len(saved.first.plain["param_groups"]) == 1:
        known = [
            (placed.unit, size)
            for placed, size in zip(units, sizes, strict=True)
            if size and placed.held is Held.SHARDED
        ]
        world_size.require_all_ranks(saved, known, checkpoint.findings, "")
    return unit_ids.units_by_id(checkpoint, saved, units)


def _placed(unit: Unit, path: str, experts: expert_optimizer.ExpertNames) -> Placed:
    """How the ranks hold a unit's optimizer state: an expert's is whole, and any other's is sharded."""
    if unit.members and all(member.name in experts for member in unit.members):
        return Placed.expert(unit, path, experts.__getitem__)
    return Placed(unit, Held.SHARDED, path)


def _is_too_small(checkpoint: Checkpoint, saved: SavedOptimizer) -> bool:
    """Whether there is too little state for it to be all that a run on one rank had."""
    held = sum(math.prod(shape) for shape in map(state_shape, saved.entries) if shape)
    candidates = parameters.once_each(parameters.candidates(checkpoint))
    trained = [candidates[position] for position in parameters.certain(candidates)] or candidates
    return held < assumptions.WHOLE_STATE_OF_ONE_RANK * sum(candidate.member.numel for candidate in trained)


def _of_whole_parameters(checkpoint: Checkpoint, saved: Saved, around: Surroundings) -> ReadOptimizer:
    """State by position: a plain optimizer's, OSS's consolidated one, or each OSS rank's share."""
    first, file = saved.first, saved.files[0]
    is_share = is_one_ranks_share(checkpoint, first, saved.is_numbered and len(saved) == 1)
    if len(saved) > 1 and (is_share or not _look_equal(saved)) and not _covers_twice(checkpoint, saved):
        merged = oss_optimizer.merge_files(checkpoint, saved, around.same_step)
        state = oss_optimizer.by_position(checkpoint, merged, file, around.is_alone)
        return ReadOptimizer(state, OptimizerOrigin(OptimizerForm.OSS_SHARES, len(saved)))
    _require_replicas(checkpoint, saved)
    if is_share:
        hint = (
            "" if first.is_one_rank else f" If the optimizer had only these parameters, say so with {option('model')}."
        )
        return _never_held(checkpoint, saved, hint)
    if len(around.wrappers) > 1 and len(first.plain["param_groups"]) == 1:
        _refuse_wrapper_order(checkpoint, saved, around.wrappers)
    state = oss_optimizer.by_position(checkpoint, first.plain, file, around.is_alone)
    return ReadOptimizer(state, OptimizerOrigin(OptimizerForm.BY_POSITION))


def _covers_twice(checkpoint: Checkpoint, saved: Saved) -> bool:
    """Whether each file by itself has state for most of the model, and so is no rank's share."""
    total = sum(tensor.numel for name, tensor in checkpoint.weights.items() if name not in checkpoint.ties)
    held = saved.map(lambda rank: sum(math.prod(shape) for shape in map(state_shape, rank.entries) if shape))
    return len(set(held.values)) == 1 and held.first > assumptions.WHOLE_STATE_OF_A_REPLICA * total


def _look_equal(saved: Saved) -> bool:
    """Whether the ranks seem to have the same state, by its shapes, its checksums and one small tensor."""
    first = saved.first.entries
    for other in (rank.entries for rank in saved.values[1:]):
        if list(map(state_shape, other)) != list(map(state_shape, first)):
            return False
        pairs = [(value, b.get(key)) for a, b in zip(first, other, strict=True) for key, value in a.items()]
        arrays = [(a, b) for a, b in pairs if isinstance(a, LazyTensor) and isinstance(b, LazyTensor) and a.shape]
        if any(known_to_differ(a, b) for a, b in arrays):
            return False
        if arrays and not same_value(*min(arrays, key=lambda pair: (pair[0].numel < 2, pair[0].numel))):
            return False
    return True


def _require_replicas(checkpoint: Checkpoint, saved: Saved) -> None:
    """Check that ranks which each saved the whole state saved the same."""

    def check() -> None:
        if positions := saved.odd_one(lambda rank: rank.ranks):
            odd, usual = positions
            cause = f"has whole optimizer state that differs from that in {saved.files[usual]}"
            raise MismatchError(cause, file=saved.files[odd], advice=f"{ONE_SAVE} Or pass {option('weights_only')}.")

    if len(saved) > 1:
        checkpoint.findings.check(check)


def _refuse_wrapper_order(checkpoint: Checkpoint, saved: Saved, wrappers: list[str]) -> None:
    """Gathered state that a script stripped of `param_id_map` looks like a plain optimizer's, in another order."""
    candidates = parameters.once_each(parameters.candidates(checkpoint))
    wrapped = [
        candidate for of_wrapper in wrapping.by_wrapper(candidates, wrappers).values() for candidate in of_wrapper
    ]
    shapes = list(map(state_shape, saved.first.entries))
    try:
        fits = only_pairing(
            [shapes],
            wrapped,
            lambda shape, candidate: shape in (None, candidate.member.shape),
            parameters.certain(wrapped),
        )
        is_suspect = fits is not None and fits != [candidate for candidate in candidates if candidate in fits]
    except Undecided:
        is_suspect = wrapped != candidates
    if is_suspect:
        raise AmbiguousError(
            "seems to have optimizer state in the order of FSDP's wrappers, but no param_id_map that says so",
            file=saved.files[0],
            advice=f"Use the whole dict that gather_full_optim_state_dict() returned, or pass "
            f"{option('weights_only')}.",
        )


# Each gives None for state of another form. The first that does not counts, so those with the surest signs come first.
_FORMS = (_of_torch_fsdp, _with_experts, _gathered, _old_oss, _by_name, _beside_shards, _beside_whole_weights)
