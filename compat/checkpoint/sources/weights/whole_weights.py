"""Weights that need no joining: one file, or a copy on every rank."""

from pathlib import Path

from compat.checkpoint import copies
from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.errors import CheckpointError, MismatchError
from compat.checkpoint.layouts import names
from compat.checkpoint.layouts.fsdp import Layout
from compat.checkpoint.ranked import Ranked
from compat.checkpoint.sources.saved.envelope import Weights
from compat.checkpoint.sources.saved.shard_signs import is_conventional_parameter, is_known_buffer, wrapper_paths
from compat.checkpoint.tensors.compare import view_of

_DRIFT = 0.01  # replicas that all-reduce their gradients stay far closer


def take_whole(checkpoint: Checkpoint, ranks: Ranked[Weights], layout: Layout | None, keep_experts: bool) -> None:
    tensors = ranks.map(lambda weights: weights.tensors)
    known = {*(layout.buffer_names if layout else ()), *(checkpoint.model.buffers if checkpoint.model else ())}
    checkpoint.buffers = {
        name for name, t in tensors.first.items() if name in known or is_known_buffer(name) or "int" in t.dtype.name
    }
    wrappers = wrapper_paths(ranks.first)
    unequal = [
        n for n in tensors.first if keep_experts and n not in checkpoint.buffers and copies.is_unequal(tensors, n)
    ]
    experts = {_holder(name, wrappers) for name in unequal}
    owners: dict[object, str] = {}
    for name, tensor in tensors.first.items():
        path = _holder(name, wrappers)
        if path in experts:
            own = zip(ranks.numbers, tensors.values, strict=True)
            checkpoint.weights |= {copies.expert_name(name, path, number): rank[name] for number, rank in own}
            continue
        owner = owners.setdefault(view_of(tensor), name)
        checkpoint.weights[name] = tensors.first[owner]
        if owner != name:
            checkpoint.ties[name] = owner

    shared = [name for name in tensors.first if name in checkpoint.weights]
    buffers = {name for name in shared if name in checkpoint.buffers or not tensors.first[name].dtype.is_floating_point}
    is_gathered = bool(wrappers or ranks.first.per_rank)  # then equal to the bit, except for experts
    if checkpoint.model is None and layout is None and not is_gathered:
        # Where the weights are replicas, whatever else differs is a buffer.
        weights = [name for name in shared if is_conventional_parameter(name)]
        buffers |= set(shared).difference(weights) if weights else set()
    copies.compare_buffers(tensors, [name for name in shared if name in buffers], checkpoint.findings)
    drift, refusal = (0.0, copies.expert_refusal) if is_gathered else (_DRIFT, _not_replicas)
    copies.compare_weights(
        tensors, [name for name in shared if name not in buffers], checkpoint.findings, drift, refusal
    )


def _holder(name: str, wrappers: list[str]) -> str:
    """The inner wrapper that owns a tensor, or else its module."""
    around = (path for path in wrappers if path and names.is_within(name, path))
    return max(around, key=len, default=names.parent(name) or name)


def _not_replicas(name: str, file: Path, first: Path) -> CheckpointError:
    return MismatchError(
        f"{name} differs from its copy in {first}, so the files are not replicas of one model",
        file=file,
        advice="For tensor-parallel parts pass --tensor-parallel, for experts --keep-experts, and for FSDP shards "
        "without metadata --model. Otherwise use the files of one save.",
    )
