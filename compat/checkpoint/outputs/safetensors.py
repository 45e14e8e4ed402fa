"""safetensors: one file, or several with Hugging Face's index. The library's writer needs all tensors in memory."""

import json
import re

from compat.checkpoint.containers.safetensors_file import INDEX_SUFFIX, METADATA_KEY
from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.errors import UnsupportedError, listing
from compat.checkpoint.outputs.plan import Extent, OutputPlan, PlannedFile
from compat.checkpoint.tensors.lazy import LazyTensor, Span

_NAME = "model.safetensors"
_SIZE = re.compile(r"\s*([0-9]+\.?[0-9]*)\s*(?:([KMGT])(i?))?B?\s*", re.I)


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as 5GB or 512MiB."""
    match = _SIZE.fullmatch(str(size))
    unit = (1024 if match[3] else 1000) ** " KMGT".index((match[2] or " ").upper()) if match else 0
    if not match or float(match[1]) * unit < 1:
        raise ValueError(f"{size!r} is not a size such as 5GB or 512MiB")
    return int(float(match[1]) * unit)


def plan_safetensors(checkpoint: Checkpoint, max_shard_size: int | None) -> OutputPlan:
    if not checkpoint.weights:
        raise UnsupportedError("there are no weights, and safetensors holds nothing else", advice="Convert to pt.")
    for name, tensor in checkpoint.weights.items():
        if tensor.dtype.safetensors is None or name == METADATA_KEY or not name.isprintable():
            raise UnsupportedError(f"safetensors cannot hold {name}, of dtype {tensor.dtype}", advice="Convert to pt.")
    for left_out in (checkpoint.module_state, checkpoint.extra):
        if left_out:
            checkpoint.findings.drop(listing(left_out, 8), "safetensors holds only weights; pt and dcp keep this")
    # The format cannot share bytes, so each tied name gets its own.
    tensors: dict[str, LazyTensor] = {name: Span(tensor, tensor.shape) for name, tensor in checkpoint.weights.items()}
    if max_shard_size is None:
        return OutputPlan([_plan_file(_NAME, tensors)], _NAME, tensors, is_folder=False)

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
    plans = [_plan_file(file, shard) for file, shard in files.items()]
    plans.append(PlannedFile.of_bytes(_NAME + INDEX_SUFFIX, json.dumps(index, indent=2).encode() + b"\n"))
    return OutputPlan(plans, plans[-1].name, tensors, is_folder=True)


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
