"""The scheme of weights that need no joining: one file, or a copy on every rank."""

from compat.checkpoint.combining import replicas
from compat.checkpoint.containers.dcp_ranks import Disputed
from compat.checkpoint.contents.checkpoint import Checkpoint, WeightsForm
from compat.checkpoint.descriptions.plain_model import PlainModel
from compat.checkpoint.errors import CheckpointError, MismatchError
from compat.checkpoint.layouts import names
from compat.checkpoint.layouts.fsdp import Layout
from compat.checkpoint.options import option
from compat.checkpoint.policy import assumptions
from compat.checkpoint.sources.saved.shard_signs import (
    is_conventional_parameter,
    is_known_buffer,
    likely_parameters,
    wrapper_paths,
)
from compat.checkpoint.sources.schemes.experts import Experts
from compat.checkpoint.sources.schemes.scheme import Joined, RankWeights, Scheme
from compat.checkpoint.stores import Location
from compat.checkpoint.tensors.compare import view_of
from compat.checkpoint.tensors.lazy import LazyTensor


def _join(checkpoint: Checkpoint, saved: RankWeights) -> Joined:
    ranks, layout = saved.ranks, saved.layout
    tensors = ranks.map(lambda weights: weights.tensors)
    wrappers = wrapper_paths(ranks.first)
    checkpoint.buffers = _known_buffers(tensors.first, layout, checkpoint.model)
    experts = Experts(saved, ranks.first.shapes, checkpoint.findings)
    by_rank = _expert_modules(tensors, checkpoint.buffers, set(wrappers)) if saved.keep_experts else {}
    named = tensors.values[saved.named]
    owners: dict[object, str] = {}
    for name, tensor in named.items():
        if name in by_rank or experts.is_numbered(name):
            _add_expert(checkpoint, name, experts.names(name, by_rank.get(name, "")), tensors, experts)
            continue
        owner = owners.setdefault(view_of(tensor), name)
        checkpoint.weights[name] = named[owner]
        if owner != name:
            checkpoint.ties[name] = owner
    _settle_disputes(checkpoint)
    experts.put_in_order(checkpoint)
    shared = tensors.at([saved.named, *(position for position in range(len(tensors)) if position != saved.named)])
    shared = shared.map(
        lambda rank: {name: tensor for name, tensor in rank.items() if name not in experts.by_local_name}
    )
    is_gathered = bool(wrappers or ranks.first.per_rank)  # then equal to the bit, except for experts
    _compare_copies(checkpoint, shared, is_gathered, knows_buffers=checkpoint.model is not None or layout is not None)
    form = WeightsForm.GATHERED if wrappers or layout is not None else WeightsForm.WHOLE
    return Joined(form, experts=experts.by_local_name)


def _settle_disputes(checkpoint: Checkpoint) -> None:
    """Of a dcp folder's tensors that differ between its ranks, only a buffer can be taken from the first."""
    for name, tensor in checkpoint.weights.items():
        if isinstance(tensor, Disputed):
            if name not in checkpoint.buffers:
                raise tensor.refusal()
            checkpoint.weights[name] = tensor.first


def _add_expert(
    checkpoint: Checkpoint, name: str, names_by_rank: tuple[str, ...], tensors: replicas.Copies, experts: Experts
) -> None:
    checkpoint.weights.update(zip(names_by_rank, (rank[name] for rank in tensors.values), strict=False))
    if name in checkpoint.buffers:
        checkpoint.buffers.remove(name)
        checkpoint.buffers.update(names_by_rank)
    else:
        experts.compare_copies(name, len(names_by_rank))


def _known_buffers(tensors: dict[str, LazyTensor], layout: Layout | None, model: PlainModel | None) -> set[str]:
    """Integers are buffers too, except for the codes of a quantised weight."""
    listed = {*(layout.buffer_names if layout else ()), *(model.buffers if model else ())}
    counters = {
        name for name, tensor in tensors.items() if "int" in tensor.dtype.name and not is_conventional_parameter(name)
    }
    return counters | {name for name in tensors if name in listed or is_known_buffer(name)}


def _expert_modules(tensors: replicas.Copies, buffers: set[str], wrappers: set[str]) -> dict[str, str]:
    """The module of each tensor that belongs to an expert, which shows itself by weights that differ between ranks."""
    holders = {name: _holder(name, wrappers) for name in tensors.first}
    experts = {holders[name] for name in holders if name not in buffers and replicas.is_unequal(tensors, name)}
    return {name: holder for name, holder in holders.items() if holder in experts}


def _compare_copies(checkpoint: Checkpoint, tensors: replicas.Copies, is_gathered: bool, knows_buffers: bool) -> None:
    """Compare the ranks' copies. Buffers may differ, and weights may drift a little unless FSDP gathered them."""
    weights = [name for name in tensors.first if name not in checkpoint.buffers]
    if is_gathered or knows_buffers:
        weights = [name for name in weights if tensors.first[name].dtype.name != "bool"]
    else:
        weights = likely_parameters({name: tensors.first[name] for name in weights})
    buffers = tensors.first.keys() - set(weights)
    replicas.compare_buffers(tensors, [name for name in tensors.first if name in buffers], checkpoint.findings)
    drift, refusal = (0.0, replicas.expert_refusal) if is_gathered else (assumptions.REPLICA_DRIFT, _not_replicas)
    replicas.compare_weights(tensors, weights, checkpoint.findings, drift, refusal)


def _holder(name: str, wrappers: set[str]) -> str:
    """The inner wrapper that owns a tensor, or else its module."""
    path = name
    while path and path not in wrappers:
        path = names.parent(path)
    return path or names.parent(name) or name


def _not_replicas(name: str, file: Location, first: Location) -> CheckpointError:
    return MismatchError(
        f"{name} differs from its copy in {first}, so the files are not replicas of one model",
        file=file,
        advice=f"For tensor-parallel parts pass {option('tensor_parallel')}, for experts {option('keep_experts')}, "
        f"and for a buffer or for FSDP shards without metadata {option('model')}. Otherwise use the files of one save.",
    )


SCHEME = Scheme(recognise=lambda *_: True, needs_other_ranks=lambda *_: False, needs_every_rank=False, join=_join)
