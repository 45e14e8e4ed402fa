"""safetensors: one file, or several with Hugging Face's index. The library's writer needs all tensors in memory."""

import json
from dataclasses import replace

from compat.checkpoint.containers import kinds
from compat.checkpoint.containers.safetensors_file import INDEX_SUFFIX, METADATA_KEY, indexed_files
from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.errors import CheckpointError, UnsupportedError
from compat.checkpoint.models.config import Entries
from compat.checkpoint.outputs.format import Expected, Format, Writing
from compat.checkpoint.outputs.plan import Extent, OutputPlan, PlannedFile
from compat.checkpoint.stores import Location
from compat.checkpoint.tensors.lazy import LazyTensor, Span
from compat.checkpoint.tensors.storage import SourceFile
from compat.checkpoint.transforms import ties

_NAME = "model.safetensors"
_INDEX = _NAME + INDEX_SUFFIX


def _plan(checkpoint: Checkpoint, writing: Writing) -> OutputPlan:
    if writing.bare:
        checkpoint = ties.with_ties_of_the_model(checkpoint)
        if checkpoint.model is None:
            ties.notice_equal_matrices(checkpoint)
        checkpoint = ties.only_once(checkpoint, checkpoint.ties)
    return plan_weights(checkpoint, writing.max_shard_size)


def plan_weights(checkpoint: Checkpoint, max_shard_size: int | None) -> OutputPlan:
    """One file, or with a size several files and their index."""
    _require_storable(checkpoint.weights)
    # The format cannot share bytes, so each tied name gets its own.
    tensors: dict[str, LazyTensor] = {name: Span(tensor, tensor.shape) for name, tensor in checkpoint.weights.items()}
    if max_shard_size is None:
        plan = OutputPlan([_plan_file(_NAME, tensors)], {_NAME: tensors}, is_folder=False)
    else:
        plan = _plan_folder(tensors, max_shard_size)
    return replace(plan, content=Checkpoint(checkpoint.weights, buffers=checkpoint.buffers))


def _require_storable(weights: dict[str, LazyTensor]) -> None:
    if not weights:
        raise UnsupportedError("there are no weights, and safetensors holds nothing else", advice="Convert to pt.")
    for name, tensor in weights.items():
        if tensor.dtype.safetensors is None or name == METADATA_KEY or not name.isprintable():
            raise UnsupportedError(f"safetensors cannot hold {name}, of dtype {tensor.dtype}", advice="Convert to pt.")


def _plan_folder(tensors: dict[str, LazyTensor], max_shard_size: int) -> OutputPlan:
    shards: list[dict[str, LazyTensor]] = []
    room = 0
    for name, tensor in tensors.items():
        if not shards or tensor.nbytes > room:
            shards.append({})
            room = max_shard_size
        shards[-1][name] = tensor
        room -= tensor.nbytes
    files = {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {name: file for file, shard in files.items() for name in shard},
    }
    planned = [_plan_file(file, shard) for file, shard in files.items()]
    planned.append(PlannedFile.of_bytes(_INDEX, json.dumps(index, indent=2).encode() + b"\n"))
    return OutputPlan(planned, {_INDEX: tensors}, is_folder=True)


def _plan_file(name: str, tensors: dict[str, LazyTensor]) -> PlannedFile:
    starts, size = {}, 0
    for key in sorted(tensors, key=lambda key: -tensors[key].dtype.itemsize):  # wide ones first, so all are aligned
        starts[key] = size
        size += tensors[key].nbytes
    entries = {
        key: {"dtype": t.dtype.safetensors, "shape": t.shape, "data_offsets": [starts[key], starts[key] + t.nbytes]}
        for key, t in tensors.items()
    }
    header = json.dumps({METADATA_KEY: {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    header = len(header).to_bytes(8, "little") + header
    extents = [Extent(tensors[key], len(header) + start) for key, start in starts.items()]
    return PlannedFile(name, len(header) + size, extents, lambda checksums: [(0, header)])


def _files_in(folder: Location) -> set[str]:
    """The index and the files that it lists. Any other safetensors file is a checkpoint of its own."""
    try:
        return {_INDEX, *(path.name for path in indexed_files(SourceFile(folder / _INDEX)).values())}
    except CheckpointError:
        return set()


def _expected(source: Checkpoint, output: Checkpoint, given: Entries) -> Expected:
    """A bare output has no second name of any tie."""
    source = ties.with_ties_of_the_model(replace(source, module_state={}, extra={}))
    is_bare = source.ties.keys().isdisjoint(output.weights)
    return Expected(ties.only_once(source, source.ties) if is_bare else source)


FORMAT = Format(
    name="safetensors",
    suffixes=(".safetensors",),
    options=("max_shard_size", "bare"),
    plan=_plan,
    holds_only_weights=True,
    recognise=lambda destination, origin: origin.container == kinds.SAFETENSORS,
    files_in=_files_in,
    expected=_expected,
)
