"""safetensors: one file, or several with Hugging Face's index. The library's writer needs all tensors in memory."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from compat.checkpoint.containers.any_file import Container
from compat.checkpoint.containers.notes import METADATA_ENTRY
from compat.checkpoint.containers.safetensors_file import INDEX_SUFFIX, METADATA_KEY, header_shape, indexed_files
from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import DamagedError, UnsupportedError
from compat.checkpoint.options import Writing
from compat.checkpoint.outputs.format import Format
from compat.checkpoint.outputs.plan import Extent, OutputPlan, PlannedFile
from compat.checkpoint.stores import Location
from compat.checkpoint.tensors.lazy import LazyTensor, Span
from compat.checkpoint.tensors.storage import SourceFile
from compat.checkpoint.transforms import ties

NAME = "model.safetensors"
_INDEX = NAME + INDEX_SUFFIX
_SHARD = re.compile(r"model-[0-9]+-of-[0-9]+\.safetensors")


def _plan(checkpoint: Checkpoint, writing: Writing) -> OutputPlan:
    if writing.bare:
        checkpoint = ties.with_ties_of_the_model(checkpoint)
        if checkpoint.model is None:
            ties.notice_equal_matrices(checkpoint)
        checkpoint = ties.only_once(checkpoint, checkpoint.ties)
    return plan_weights(checkpoint, writing.max_shard_size)


def plan_weights(checkpoint: Checkpoint, max_shard_size: int | None, notes: str = "") -> OutputPlan:
    """One file, or with a size several files and their index. Each file has the notes."""
    _require_storable(checkpoint.weights)
    # The format cannot share bytes, so each tied name gets its own.
    tensors: dict[str, LazyTensor] = {name: Span(tensor, tensor.shape) for name, tensor in checkpoint.weights.items()}
    if max_shard_size is None:
        plan = OutputPlan([_plan_file(NAME, tensors, notes)], {NAME: tensors})
    else:
        plan = _plan_folder(tensors, max_shard_size, notes)
    return replace(
        plan, content=Checkpoint(checkpoint.weights, buffers=checkpoint.buffers, findings=checkpoint.findings)
    )


def _require_storable(weights: dict[str, LazyTensor]) -> None:
    if not weights:
        raise UnsupportedError("there are no weights, and safetensors holds nothing else", advice="Convert to pt.")
    for name, tensor in weights.items():
        is_packed_number = tensor.dtype.values_per_element > 1 and not tensor.shape
        if tensor.dtype.safetensors is None or is_packed_number or name == METADATA_KEY or not name.isprintable():
            raise UnsupportedError(f"safetensors cannot hold {name}, of dtype {tensor.dtype}", advice="Convert to pt.")


def _plan_folder(tensors: dict[str, LazyTensor], max_shard_size: int, notes: str) -> OutputPlan:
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
    planned = [_plan_file(file, shard, notes) for file, shard in files.items()]
    planned.append(PlannedFile.of_bytes(_INDEX, json.dumps(index, indent=2).encode() + b"\n"))
    return OutputPlan(planned, {_INDEX: tensors})


def _plan_file(name: str, tensors: dict[str, LazyTensor], notes: str) -> PlannedFile:
    starts, size = {}, 0
    for key in sorted(tensors, key=lambda key: -tensors[key].dtype.itemsize):  # wide ones first, so all are aligned
        starts[key] = size
        size += tensors[key].nbytes
    entries: dict[str, Any] = {METADATA_KEY: {"format": "pt", **({METADATA_ENTRY: notes} if notes else {})}}
    for key, tensor in tensors.items():
        offsets = [starts[key], starts[key] + tensor.nbytes]
        entries[key] = {"dtype": tensor.dtype.safetensors, "shape": header_shape(tensor), "data_offsets": offsets}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    header = len(header).to_bytes(8, "little") + header
    extents = [Extent(tensors[key], len(header) + start) for key, start in starts.items()]
    return PlannedFile(name, len(header) + size, extents, lambda checksums: [(0, header)])


def indexed_files_in(folder: Location, names: Sequence[str]) -> list[str]:
    """The index and the files that it lists. Without a sound index, the files that are named as its would be.

    Only a whole set of those counts where there is no index at all. A stray one may be anybody's.
    """
    shards = list(filter(_SHARD.fullmatch, names))
    if _INDEX not in names:
        counts = {int(name.removesuffix(".safetensors").rpartition("-")[2]) for name in shards}
        return shards if counts == {len(shards)} else []
    try:
        listed = {path.name for path in indexed_files(SourceFile(folder / _INDEX)).values()}
    except DamagedError:
        return [_INDEX, *shards]
    return [_INDEX, *(name for name in names if name in listed and name.endswith(".safetensors"))]


def _as_stored(source: Checkpoint, writing: Writing, stored: Container) -> tuple[Checkpoint, Writing]:
    """A bare output has no second name of any tie."""
    aliases = ties.with_ties_of_the_model(source).ties.keys()
    return source, replace(writing, bare=bool(aliases) and aliases.isdisjoint(stored.tree))


FORMAT = Format(
    name="safetensors",
    suffixes=(".safetensors",),
    options=("max_shard_size", "bare"),
    plan=_plan,
    is_folder=lambda writing: writing.max_shard_size is not None,
    holds_only_weights=True,
    files_in=indexed_files_in,
    is_in_the_way=lambda name: name == NAME,  # transformers prefers it to an index
    as_stored=_as_stored,
)
