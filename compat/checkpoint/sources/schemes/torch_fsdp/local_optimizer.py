"""Each rank's own `optimizer.state_dict()` under torch's first FSDP, whose ids are flat parameters or original ones."""

from dataclasses import replace
from operator import itemgetter

from compat.checkpoint.combining.fsdp_shards import Held, Placed
from compat.checkpoint.combining.ranked import Ranked
from compat.checkpoint.contents.advice import ONE_SAVE, ask_for_model, or_weights_only
from compat.checkpoint.contents.checkpoint import Checkpoint, OptimizerState
from compat.checkpoint.descriptions.plain_model import PlainModel
from compat.checkpoint.errors import AmbiguousError, MismatchError, UnsupportedError, blaming
from compat.checkpoint.layouts import names
from compat.checkpoint.layouts.fsdp import Member, Unit
from compat.checkpoint.layouts.optimizer import state_shape
from compat.checkpoint.policy import assumptions
from compat.checkpoint.sources.saved.envelope import Weights
from compat.checkpoint.sources.saved.saved_optimizer import SavedOptimizer
from compat.checkpoint.sources.saved.shard_signs import wrapper_paths
from compat.checkpoint.sources.schemes.fsdp import optimizer as fsdp_optimizer
from compat.checkpoint.sources.schemes.fsdp import unit_ids, wrapping
from compat.checkpoint.sources.schemes.matching import Undecided
from compat.checkpoint.sources.schemes.parameters import Candidate, once_each
from compat.checkpoint.sources.schemes.torch_fsdp import local_weights
from compat.checkpoint.sources.schemes.torch_fsdp.piece_joining import replicas_by_shard
from compat.checkpoint.sources.schemes.torch_fsdp.stretches import Stretches
from compat.checkpoint.tensors.compare import same_value
from compat.checkpoint.tensors.pieces import Piece

Saved = Ranked[SavedOptimizer]

_RANKS_BY_NAME = "The optimizer's files record no rank, so each is taken for the rank in its name."


def join_ranks(checkpoint: Checkpoint, saved: Saved, weights: Ranked[Weights]) -> OptimizerState:
    """Join each rank's own optimizer state.

    `weights` are the state dicts of the same ranks, and only they record which shard a rank holds.
    """
    if saved.numbers != weights.numbers:
        raise saved.incomplete(max(saved.numbers[-1], weights.numbers[-1]) + 1, f" {or_weights_only()}")
    if saved.files != weights.files and len(saved) > 1:
        checkpoint.findings.assume(_RANKS_BY_NAME)
    saved, weights = _one_replica(checkpoint, saved, weights)
    with blaming(saved.files[0]):
        stretches = Stretches(checkpoint, saved, weights)
        if (listed := stretches.recorded_names()) is not None:
            return stretches.joined(listed)
        model = _required_model(checkpoint)
        listed, units = stretches.names_from(model), _units_by_id(checkpoint, model, saved, weights)
        if units is not None and listed in (None, [name for placed in units for name in placed.names]):
            _assume_order(model, checkpoint, [placed.unit.numel for placed in units])
            return fsdp_optimizer.join_optimizer(checkpoint, saved, units)
        if listed is None:
            cause = "has optimizer state that fits neither the flat parameters nor the original ones"
            raise MismatchError(cause, advice=f"Check that the files are from one save. {ask_for_model(checkpoint)}")
        if units is not None:
            cause = "has optimizer state that fits both the flat parameters and the original ones"
            raise AmbiguousError(cause, advice=f"Save it with FSDP.optim_state_dict. {or_weights_only()}")
        _assume_order(model, checkpoint, [checkpoint.weights[name].numel for name in listed])
        return stretches.joined(listed)


def has_stretches(saved: Saved) -> bool:
    """Whether the ranks have the same ids, and state for different ones. Every rank has a shard of a flat parameter."""
    shapes = [list(map(state_shape, of_rank.entries)) for of_rank in saved.values]
    has_same_groups = (
        len({tuple(len(group["params"]) for group in of_rank.plain["param_groups"]) for of_rank in saved.values}) == 1
    )
    are_vectors = all(len(shape) == 1 for of_rank in shapes for shape in of_rank if shape)
    return has_same_groups and are_vectors and len({tuple(map(bool, of_rank)) for of_rank in shapes}) > 1


def join_stretches(checkpoint: Checkpoint, saved: Saved, whole: Ranked[Weights]) -> OptimizerState:
    """Join the stretches of state beside whole weights.

    Nothing records the world size there, so only state for every parameter shows that all is here.
    """
    with blaming(saved.files[0]):
        stretches = Stretches(checkpoint, saved, whole)
        listed = stretches.recorded_names()
        if listed is None and (listed := stretches.names_from(model := _required_model(checkpoint))) is not None:
            _assume_order(model, checkpoint, [checkpoint.weights[name].numel for name in listed])
        state = None if listed is None else stretches.joined(listed)
        if state is None or _lacks_state(state, checkpoint.model):
            cause = f"has optimizer state of {len(saved)} ranks, whose stretches do not add up to the parameters"
            raise MismatchError(cause, advice=f"Check that no rank's file is missing. {ask_for_model(checkpoint)}")
    checkpoint.findings.assume(_RANKS_BY_NAME)
    return state


def _lacks_state(state: OptimizerState, model: PlainModel | None) -> bool:
    """Whether a parameter has none, and is not known to be frozen."""
    frozen = set() if model is None else model.frozen
    return any(not entry and name not in frozen for name, entry in zip(state.names or [], state.entries, strict=True))


def _required_model(checkpoint: Checkpoint) -> PlainModel:
    if checkpoint.model is None:
        cause = "has optimizer state by position, and the files do not say which parameters it belongs to"
        raise AmbiguousError(cause, advice=ask_for_model(checkpoint))
    return checkpoint.model


def _assume_order(model: PlainModel, checkpoint: Checkpoint, sizes: list[int]) -> None:
    if len(set(sizes)) < len(sizes):
        order = "the model's order" if model.groups is None else "the order of the optimizer that was given"
        checkpoint.findings.assume(
            f"The optimizer state has positions and no names, so state of equal length is taken in {order}."
        )


def _one_replica(checkpoint: Checkpoint, saved: Saved, weights: Ranked[Weights]) -> tuple[Saved, Ranked[Weights]]:
    """One rank for each shard, in their order. Under hybrid sharding the others must have the same state."""
    tensors = weights.map(lambda of_rank: of_rank.tensors)
    keys = {tensor.holder.cuts: key for key, tensor in tensors.first.items() if isinstance(tensor, Piece)}
    if len(keys) > 1 or len(next(iter(keys))) > 1:
        raise UnsupportedError(
            "has each rank's own optimizer state, for a model that is sharded over more than one group of ranks",
            file=saved.files[0],
            advice=f"Save it with FSDP.optim_state_dict. {or_weights_only()}",
        )
    pieces: Ranked = tensors.map(itemgetter(*keys.values()))
    shards = replicas_by_shard(pieces)

    def compare_replicas() -> None:
        for first, other in ((shard[0], other) for shard in shards for other in shard[1:]):
            if not same_value(saved.values[first].entries, saved.values[other].entries):
                cause = f"has optimizer state that differs from that of its replica, {saved.files[first]}"
                raise MismatchError(cause, file=saved.files[other], advice=f"{ONE_SAVE} {or_weights_only()}")

    checkpoint.findings.check(compare_replicas)
    kept = [shard[0] for shard in shards]
    return saved.at(kept), weights.at(kept)


def _units_by_id(
    checkpoint: Checkpoint, model: PlainModel, saved: Saved, weights: Ranked[Weights]
) -> list[Placed] | None:
    """The flat parameter of each id. None if the ids are not flat parameters."""
    first, sizes = weights.first, saved.map(unit_ids.state_sizes)
    is_local = bool(local_weights.flat_keys(first))
    if sizes.odd_one(list) or (is_local and local_weights.named_stretches(weights, model)):
        return None
    if not model.parameters.keys() <= checkpoint.weights.keys():
        return None
    if is_local:
        wrappers = local_weights.flat_wrappers(first, model, but=[])
        units = [
            Placed(replace(wrapper.units[0], key=key), Held.SHARDED, wrapper.path) for key, wrapper in wrappers.items()
        ]
    elif wrapper_paths(first):
        units = _units_of_sharded(first, model)
    else:  # a script copied the state dict without its `_metadata`, so only the sizes show the wrappers
        try:
            return unit_ids.units_of_whole_weights(checkpoint, saved, [])
        except Undecided:
            return None
    whole = [name for name in model.parameters if name in first.tensors and not isinstance(first.tensors[name], Piece)]
    units += [
        Placed(Unit(candidate.member.name, (candidate.member,)), Held.COPIED)
        for candidate in once_each(_candidates(first, model, whole))
    ]
    try:
        return unit_ids.units_by_id(checkpoint, saved, unit_ids.in_parameters_order(checkpoint, units))
    except MismatchError:
        return None


def _candidates(weights: Weights, model: PlainModel, keys: list[str]) -> list[Candidate]:
    owners = model.ties
    return [Candidate(Member(key, weights.tensors[key].shape), owners.get(key, key)) for key in keys]


def _units_of_sharded(weights: Weights, model: PlainModel) -> list[Placed]:
    """A sharded state dict lists the parameters in their flat order, but does not show which of them are tied."""
    sharded = [key for key, tensor in weights.tensors.items() if isinstance(tensor, Piece)]
    units = []
    for path, of_wrapper in wrapping.by_wrapper(_candidates(weights, model, sharded), wrapper_paths(weights)).items():
        if members := tuple(candidate.member for candidate in once_each(of_wrapper)):
            units.append(Placed(Unit(names.join(path, assumptions.TORCH_FLAT_KEYS[0]), members), Held.SHARDED, path))
    return units
