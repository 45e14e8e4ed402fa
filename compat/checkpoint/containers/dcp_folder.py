"""A folder that torch.distributed.checkpoint wrote. torch's own reader would run its `.metadata` as a pickle."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from compat.checkpoint import limits
from compat.checkpoint.containers.objects import TextKeyed
from compat.checkpoint.containers.rebuild import counts
from compat.checkpoint.containers.torch_file import read_zip
from compat.checkpoint.containers.unpickler import unpickle
from compat.checkpoint.errors import DamagedError, UnsupportedError, blaming
from compat.checkpoint.tensors import boxes
from compat.checkpoint.tensors.boxes import Box, Shape
from compat.checkpoint.tensors.compare import alike
from compat.checkpoint.tensors.dtypes import DTYPES, DType
from compat.checkpoint.tensors.lazy import LazyTensor, Mosaic
from compat.checkpoint.tensors.storage import SourceFile, Storage

METADATA_NAME = ".metadata"
DATA_SUFFIX = ".distcp"


def read_dcp(file: SourceFile) -> tuple[dict[str, Any], list[SourceFile]]:
    """The nested state dict that was saved, and the files with its data. `file` is the folder's `.metadata`."""
    with file.stream() as stream:
        metadata = unpickle(stream)
    data_files: dict[str, SourceFile] = {}

    def data_file(name: str) -> SourceFile:
        if name not in data_files:
            data_files[name] = SourceFile(file.path.with_name(name))
        return data_files[name]

    items = []
    try:
        fields = metadata.attributes
        readers = {}
        for index, place in fields["storage_data"].items():
            offsets = index.attributes.get("offset")
            key = index.attributes["fqn"], None if offsets is None else tuple(offsets)
            readers[key] = _item_reader(place.attributes, data_file)
        for name, entry in fields["state_dict_metadata"].items():
            is_tensor = entry.kind.endswith("TensorStorageMetadata")
            value = _tensor(name, entry.attributes, readers) if is_tensor else readers[name, None]()
            items.append(((fields.get("planner_data") or {}).get(name, (name,)), value))
        tree = nested(items)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise DamagedError(f"is corrupt ({type(error).__name__}: {str(error)[:100]})") from None
    return tree, list(data_files.values())


def _item_reader(place: dict[str, Any], data_file: Callable[[str], SourceFile]) -> Callable[[], Any]:
    name = place["relative_path"]
    if Path(name).name != name:
        raise ValueError("it names a file in another folder")
    if place.get("transform_descriptors"):
        raise UnsupportedError("was saved through a stream transform", advice="Save it again without extensions.")
    file = data_file(name)
    start, length = counts([place["offset"], place["length"]])
    if start + length > file.size:
        raise DamagedError("is truncated", file=file.path)

    def read() -> Any:
        with blaming(file.path):
            return read_zip(file, start, length)

    return read


def _tensor(name: str, entry: dict[str, Any], readers: dict[Any, Callable[[], Any]]) -> LazyTensor:
    properties = entry["properties"]
    dtype = DTYPES[(properties.attributes.get("dtype") or properties.state[0]).name]
    shape = counts(entry["size"])
    chunks = [(counts(chunk.attributes["offsets"]), counts(chunk.attributes["sizes"])) for chunk in entry["chunks"]]
    chunks = sorted(chunk for chunk in chunks if math.prod(chunk[1]))
    if not _cover(chunks, shape):
        raise ValueError(f"the chunks of {name} do not cover it")
    return Mosaic(dtype, shape, [(offsets, _Chunk(dtype, sizes, readers[name, offsets])) for offsets, sizes in chunks])


def _cover(chunks: list[Box], shape: Shape) -> bool:
    whole = ((0,) * len(shape), shape)
    if any(boxes.overlap(chunk, whole) != chunk for chunk in chunks):
        return False
    for position, chunk in enumerate(chunks if shape else ()):
        end = chunk[0][0] + chunk[1][0]
        for other in itertools.islice(chunks, position + 1, None):
            if other[0][0] >= end:
                break
            if boxes.overlap(chunk, other):
                return False
    return sum(math.prod(sizes) for _, sizes in chunks) == math.prod(shape)


def nested(items: Iterable[tuple[tuple[str | int, ...], Any]]) -> dict[str, Any]:
    """The tree that has each value at its path."""
    tree: dict[str, Any] = {}
    for path, value in items:
        _insert(tree, path, value)
    return tree


def _insert(tree: Any, path: tuple[str | int, ...], value: object) -> None:
    if len(path) > limits.NESTING:
        raise limits.past_limit(f"{limits.NESTING} levels of nesting")
    for key, following in zip(path, [*path[1:], None], strict=True):
        if isinstance(key, int):
            if counts([key])[0] >= limits.PICKLE_CONTAINERS:
                raise limits.past_limit(f"{limits.PICKLE_CONTAINERS:,} items in a list")
            tree.extend([None] * (key + 1 - len(tree)))
        else:
            tree.setdefault(key, None)
        if following is None:
            tree[key] = value
        elif tree[key] is None:
            tree[key] = [] if isinstance(following, int) else TextKeyed()
        tree = tree[key]


class _Chunk(LazyTensor):
    """Each chunk is a zip of its own, which is opened only when it is needed."""

    __slots__ = ("_open", "_tensor")

    def __init__(self, dtype: DType, shape: Shape, open_chunk: Callable[[], Any]) -> None:
        super().__init__(dtype, shape)
        self._open = open_chunk
        self._tensor: LazyTensor | None = None

    def _opened(self) -> LazyTensor:
        if self._tensor is None:
            tensor = self._open()
            if not isinstance(tensor, LazyTensor) or not alike(tensor, self):
                raise DamagedError(f"a chunk of the dcp folder is not the {self!r} that {METADATA_NAME} describes")
            self._tensor = self._tensor or tensor  # another thread may have been quicker
        return self._tensor

    def storages(self) -> Iterator[Storage]:
        return self._opened().storages()

    def fill_box(self, offsets: Shape, out: np.ndarray) -> None:
        self._opened().fill_box(offsets, out)
