"""The scheme of torch's own FSDP, whose state dicts hold ShardedTensors or DTensors."""

from collections.abc import Collection
from dataclasses import replace
from operator import itemgetter

from compat.checkpoint.combining import replicas
from compat.checkpoint.combining.ranked import first_difference
from compat.checkpoint.contents.checkpoint import Checkpoint, WeightsForm
from compat.checkpoint.descriptions.plain_model import PlainModel
from compat.checkpoint.layouts import names
from compat.checkpoint.layouts.fsdp import Layout
from compat.checkpoint.policy import assumptions
from compat.checkpoint.sources.saved.envelope import Weights
from compat.checkpoint.sources.saved.shard_signs import is_conventional_parameter, is_known_buffer, likely_parameters
from compat.checkpoint.sources.schemes.scheme import Joined, RankWeights, Scheme
from compat.checkpoint.sources.schemes.torch_fsdp import local_weights
from compat.checkpoint.sources.schemes.torch_fsdp.piece_joining import (
    join_pieces,
    not_replicas,
    pieces_among,
    require_recorded_ranks,
)
from compat.checkpoint.tensors.compare import view_of
from compat.checkpoint.tensors.lazy import LazyTensor
from compat.checkpoint.tensors.pieces import Piece


def has_pieces(weights: Weights) -> bool:
    return any(isinstance(tensor, Piece) for tensor in weights.tensors.values())


def _needs_other_ranks(weights: Weights, layouts: Collection[Layout], model: PlainModel | None) -> bool:
    return any(piece.holder.world_size > 1 for piece in pieces_among(weights.tensors.values()))


def _alike_on_all_ranks(weights: Weights) -> dict[str, LazyTensor]:
    """A local state dict can have each rank's own stretch of a parameter's elements, so nothing need be alike."""
    return {} if local_weights.flat_keys(weights) else weights.tensors


def plain_name(name: str) -> str:
    """A name without the children that torch's wrappers put into it."""
    return _without_torch_children(names.unwrapped(name))


def _without_torch_children(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in assumptions.TORCH_WRAPPER_CHILDREN)


def _with_plain_names(weights: Weights) -> Weights:
    return replace(
        weights,
        tensors={plain_name(key): tensor for key, tensor in weights.tensors.items()},
        others={plain_name(key): value for key, value in weights.others.items()},
        modules=None if weights.modules is None else tuple(map(_without_torch_children, weights.modules)),
        versions={plain_name(key): value for key, value in weights.versions.items()},
    )


def _join(checkpoint: Checkpoint, saved: RankWeights) -> Joined:
    tensors, findings = saved.ranks.map(lambda weights: weights.tensors), checkpoint.findings
    tensors.require_same(dict.fromkeys, lambda *pair: f"another model ({first_difference(*pair)})")
    require_recorded_ranks(tensors.map(lambda rank: pieces_among(rank[key] for key in tensors.first)), findings)
    flat = local_weights.flat_keys(saved.ranks.first)
    joined = local_weights.join_local(checkpoint, saved.ranks) if flat else {}
    whole = []
    for key, tensor in tensors.first.items():
        if key in joined or key in flat:
            continue
        if isinstance(tensor, Piece):
            joined[key] = join_pieces(key, tensors.map(itemgetter(key)), findings)
        else:
            joined[key] = tensor
            whole.append(key)
    checkpoint.weights = {key: joined[key] for key in (*tensors.first, *joined) if key in joined}
    _compare_whole(checkpoint, tensors, whole)
    _tie_views(checkpoint, tensors, [key for key in tensors.first if key not in flat])
    if flat:
        return Joined(WeightsForm.FSDP_SHARDS)
    # FSDP moves a module's parameters behind those that it ignores.
    managed = {names.parent(key) for key, tensor in tensors.first.items() if isinstance(tensor, Piece)}
    is_moved = any(is_conventional_parameter(key) and names.parent(key) in managed for key in whole)
    return Joined(WeightsForm.SHARDED_TENSORS, knows_order=not is_moved)


def _compare_whole(checkpoint: Checkpoint, tensors: replicas.Copies, keys: list[str]) -> None:
    """Every rank has all of a buffer, and of a parameter that FSDP left alone."""
    tensors.require_same(
        lambda rank: {key: repr(rank[key]) for key in keys}, lambda *pair: f"another model ({first_difference(*pair)})"
    )
    if checkpoint.model is None:
        parameters = set(likely_parameters({key: tensors.first[key] for key in keys}))
    else:
        parameters = checkpoint.model.parameters.keys() & keys
    checkpoint.buffers |= {key for key in keys if is_known_buffer(key) and key not in parameters}
    replicas.compare_buffers(tensors, [key for key in keys if key not in parameters], checkpoint.findings)
    unmanaged = [key for key in keys if key in parameters]
    replicas.compare_weights(tensors, unmanaged, checkpoint.findings, assumptions.REPLICA_DRIFT, not_replicas)


def _tie_views(checkpoint: Checkpoint, tensors: replicas.Copies, keys: list[str]) -> None:
    """Tie the names that are one view of one storage on every rank."""
    owners: dict[object, str] = {}
    for key in (key for key in keys if checkpoint.weights[key].numel):
        views = tuple(view for rank in tensors.values for view in _views(rank[key]))
        owner = owners.setdefault((views, checkpoint.weights[key].shape), key)
        if owner != key:
            checkpoint.weights[key], checkpoint.ties[key] = checkpoint.weights[owner], owner


def _views(tensor: LazyTensor) -> list[object]:
    held = [tile for _, tile in tensor.tiles] if isinstance(tensor, Piece) else [tensor]
    return [view_of(view) for view in held if view.numel]


SCHEME = Scheme(
    recognise=lambda weights, *_: has_pieces(weights),
    needs_other_ranks=_needs_other_ranks,
    alike_on_all_ranks=_alike_on_all_ranks,
    with_plain_names=_with_plain_names,
    join=_join,
)
