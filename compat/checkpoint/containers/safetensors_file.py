"""safetensors files, and Hugging Face's index over several."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from compat.checkpoint.containers import notes
from compat.checkpoint.containers.rebuild import counts
from compat.checkpoint.errors import DamagedError, MismatchError, UnsupportedError
from compat.checkpoint.policy import limits
from compat.checkpoint.policy.limits import past_limit
from compat.checkpoint.stores import Location
from compat.checkpoint.tensors.dtypes import DTYPES, DType
from compat.checkpoint.tensors.lazy import LazyTensor, Stored
from compat.checkpoint.tensors.storage import SourceFile, Storage

INDEX_SUFFIX = ".index.json"
METADATA_KEY = "__metadata__"
_DTYPES = {dtype.safetensors: dtype for dtype in DTYPES.values() if dtype.safetensors}
_MALFORMED = (AttributeError, KeyError, RecursionError, TypeError, ValueError)


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and not any(head[4:8])


def read_safetensors(file: SourceFile) -> tuple[dict[str, LazyTensor], notes.Notes, bool]:
    """The tensors, our notes, and whether torch's writer for Hugging Face saved it as one rank's slices."""
    tensors, metadata = read_from(file, 0)
    metadata = metadata if isinstance(metadata, dict) else {}
    is_of_one_rank = "DCP_SHARDING_INFO" in metadata and file.path.name.startswith("shard-")
    return tensors, notes.parse(metadata.get(notes.METADATA_ENTRY)), is_of_one_rank


def read_from(file: SourceFile, offset: int) -> tuple[dict[str, LazyTensor], Any]:
    """The tensors and the free metadata of a safetensors file that runs from `offset` to the end.

    The library hands out whole tensors only, so the header is read here.
    """
    length = int.from_bytes(file.read(offset, 8), "little")
    data_at = offset + 8 + length
    tensors: dict[str, LazyTensor] = {}
    extents = []
    try:
        header = read_json(file, offset + 8, length)
        for name, entry in header.items():
            if name == METADATA_KEY:
                continue
            if entry["dtype"] not in _DTYPES:
                advice = "Cast it with safetensors' own library."
                raise UnsupportedError(f"{name} has the unknown dtype {entry['dtype']}", advice=advice)
            start, stop = counts(entry["data_offsets"])
            storage = Storage(file, data_at + start, stop - start)
            dtype = _DTYPES[entry["dtype"]]
            tensors[name] = Stored(storage, dtype, _packed_shape(counts(entry["shape"]), dtype))
            extents.append((start, stop))
            if tensors[name].nbytes != storage.nbytes:
                raise ValueError(f"the shape of {name} does not match its bytes")
    except _MALFORMED as error:
        raise DamagedError(f"is corrupt: its header is malformed ({str(error)[:100]})") from None
    extents.sort()
    if [0, *(stop for _, stop in extents)] != [*(start for start, _ in extents), file.size - data_at]:
        raise DamagedError("is truncated or corrupt: its tensors do not fill it")
    return tensors, header.get(METADATA_KEY)


def _packed_shape(shape: Sequence[int], dtype: DType) -> tuple[int, ...]:
    """The header counts values. torch counts elements, each of which may hold several."""
    if dtype.values_per_element == 1:
        return tuple(shape)
    if not shape or shape[-1] % dtype.values_per_element:
        raise ValueError(f"torch's {dtype} cannot hold the shape {list(shape)}")
    return (*shape[:-1], shape[-1] // dtype.values_per_element)


def header_shape(tensor: LazyTensor) -> tuple[int, ...]:
    """The inverse of `_packed_shape`."""
    return (*tensor.shape[:-1], tensor.shape[-1] * tensor.dtype.values_per_element) if tensor.shape else ()


def indexed_files(index: SourceFile) -> dict[str, Location]:
    """The file of each tensor. An index can name only files beside it."""
    try:
        weight_map = read_json(index, 0, index.size)["weight_map"]
        if any(Path(name).name != name or "\0" in name for name in weight_map.values()):
            raise ValueError("it names a file in another folder")
    except _MALFORMED as error:
        raise DamagedError(f"is not a valid index ({str(error)[:100]})", file=index.path) from None
    return {tensor: index.path.parent / name for tensor, name in weight_map.items()}


def indexed_tensors(index: SourceFile, files: dict[str, Location], contents: dict[Location, Any]) -> dict[str, Any]:
    """The tensors that an index lists. Its files must hold exactly those."""
    held = {(name, path) for path, tensors in contents.items() if isinstance(tensors, dict) for name in tensors}
    if odd := held.symmetric_difference(files.items()):
        name, path = min(odd, key=str)
        advice = "Use the index and the files of one save."
        raise MismatchError(f"disagrees with {index.path.name} about {name}", file=path, advice=advice)
    return {name: contents[path][name] for name, path in files.items()}


def read_json(file: SourceFile, start: int, length: int) -> Any:
    if start + length > file.size:
        raise DamagedError("is truncated: its header ends after the file")
    if length > limits.PICKLE_BYTES:
        raise past_limit(f"{limits.PICKLE_BYTES >> 20} MiB for a header")
    return json.loads(file.read(start, length))
