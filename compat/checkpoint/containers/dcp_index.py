"""What a `.metadata` says: a folder's items, their chunks, and where each lies. torch would run it as a pickle."""

import re
from typing import Any, NamedTuple

from compat.checkpoint.containers.objects import Foreign
from compat.checkpoint.containers.rebuild import counts
from compat.checkpoint.containers.unpickler import unpickle_records
from compat.checkpoint.errors import UnsupportedError
from compat.checkpoint.policy import limits
from compat.checkpoint.policy.limits import past_limit
from compat.checkpoint.tensors.boxes import Box, Shape
from compat.checkpoint.tensors.dtypes import DTYPES, DType
from compat.checkpoint.tensors.storage import SourceFile

KeyPath = tuple[str | int, ...]
Place = tuple[str, int, int]  # a file's name, an offset and a length

_RECORDS_PER_CHUNK = 3
_MOST_SHARED_SHAPES = 2**18
_LAYER = re.compile(r"(?P<list>.*?layers)\.(?P<number>[0-9]{1,9})\.")


class TensorEntry(NamedTuple):
    """A tensor as an index lists it, with the boxes in which it was saved."""

    dtype: DType
    shape: Shape
    chunks: list[Box]


class Index(NamedTuple):
    """The checked content of one `.metadata`."""

    entries: dict[str, TensorEntry | None]  # None for an object
    paths: dict[str, KeyPath]  # of the items in the nested state dict
    places: dict[tuple[str, Shape | None], Place]  # by an item's name and, for a tensor, the corner of a chunk


class IndexReader:
    """Reads the indexes of one folder, which share the limits. A malformed one raises a builtin error."""

    def __init__(self, files: list[SourceFile]) -> None:
        if sum(file.size for file in files) > limits.DCP_METADATA_BYTES:
            raise past_limit(f"{limits.DCP_METADATA_BYTES >> 30} GiB for the metadata of a dcp folder")
        self._records_left = _RECORDS_PER_CHUNK * limits.DCP_CHUNKS
        self._chunks_left = limits.DCP_CHUNKS
        self._shapes: dict[Shape, Shape] = {}
        self._condensers = {
            "ChunkStorageMetadata": self._chunk,
            "MetadataIndex": self._key,
            "_StorageInfo": self._place,
            "TensorStorageMetadata": self._tensor,
        }

    def read(self, file: SourceFile) -> Index:
        with file.stream() as stream:
            fields = unpickle_records(stream, file.size, self._condensers).attributes
        entries = {name: self._entry(entry) for name, entry in fields["state_dict_metadata"].items()}
        planned = fields.get("planner_data") or {}
        entries = {name: entries[name] for name in _in_saved_order(list(entries), list(planned))}
        paths = {name: _path(planned.get(name, (name,))) for name in entries}
        places = {}
        for key, place in fields["storage_data"].items():
            places[self._record(key, _Key)] = self._record(place, _Place)
        return Index(entries, paths, places)

    def _entry(self, entry: Any) -> TensorEntry | None:
        if isinstance(entry, Foreign) and not entry.kind.endswith("TensorStorageMetadata"):
            return None
        tensor = self._record(entry, TensorEntry)
        self._chunks_left -= len(tensor.chunks)
        if self._chunks_left < 0:
            raise _too_many_chunks()
        return tensor._replace(chunks=[self._record(chunk, _Chunk) for chunk in tensor.chunks])

    def _record(self, value: Any, kind: type) -> Any:
        """An object that the pickle recalls a second time is not condensed yet."""
        if type(value) is Foreign:
            value = self._condensers[value.kind.rpartition(".")[2]](value.attributes)
        if type(value) is not kind:
            raise TypeError("an entry is of the wrong class")
        return value

    def _chunk(self, fields: dict) -> "_Chunk":
        self._count_record()
        return _Chunk((self._shape(fields["offsets"]), self._shape(fields["sizes"])))

    def _key(self, fields: dict) -> "_Key":
        self._count_record()
        name, corner = fields["fqn"], fields.get("offset")
        if type(name) is not str:
            raise TypeError("a name is not text")
        return _Key((name, None if corner is None else self._shape(corner)))

    def _place(self, fields: dict) -> "_Place":
        self._count_record()
        if fields.get("transform_descriptors"):
            raise UnsupportedError("was saved through a stream transform", advice="Save it again without extensions.")
        name, offset, length = fields["relative_path"], fields["offset"], fields["length"]
        if type(name) is not str or type(offset) is not int or type(length) is not int or offset < 0 or length < 0:
            raise ValueError("impossible place")
        return _Place((name, offset, length))

    def _tensor(self, fields: dict) -> TensorEntry:
        properties = fields["properties"]
        dtype = DTYPES[(properties.attributes.get("dtype") or properties.state[0]).name]
        self._count_record()
        return TensorEntry(dtype, self._shape(fields["size"]), fields["chunks"])

    def _count_record(self) -> None:
        self._records_left -= 1
        if self._records_left < 0:
            raise _too_many_chunks()

    def _shape(self, values: Any) -> Shape:
        """Equal shapes and corners are shared. Only plain numbers are safe to hash."""
        for value in values:
            if type(value) is not int:
                raise ValueError("impossible shape")
        shape = self._shapes.get(tuple(values))
        if shape is None:
            shape = counts(values)
            if len(self._shapes) < _MOST_SHARED_SHAPES:
                self._shapes[shape] = shape
        return shape


class _Chunk(tuple):
    """A `Box` that was checked. A pickle cannot make a tuple of this class, or of the next two, in any other way."""

    __slots__ = ()


class _Key(tuple):
    """A key of `Index.places`."""

    __slots__ = ()


class _Place(tuple):
    """A `Place` that was checked."""

    __slots__ = ()


def _path(path: Any) -> KeyPath:
    if len(path) > limits.NESTING:
        raise past_limit(f"{limits.NESTING} levels of nesting")
    if not path or not all(isinstance(key, str | int) for key in path):
        raise ValueError("impossible path")
    return tuple(path)


def _too_many_chunks() -> UnsupportedError:
    return past_limit(f"{limits.DCP_CHUNKS:,} chunks in a dcp folder")


def _in_saved_order(as_written: list[str], as_planned: list[str]) -> list[str]:
    """The keys in the order of the state dict that was saved.

    torch deals out replicated tensors to the ranks, and lists them rank by rank. Only the planner's list keeps their
    order. That list has the stages of a pipeline backwards, which shows in the numbers of the layers.
    """
    if as_written == as_planned or set(as_written) != set(as_planned):
        return as_written
    return as_written if _has_layers_in_order(as_written) and not _has_layers_in_order(as_planned) else as_planned


def _has_layers_in_order(names: list[str]) -> bool:
    last: dict[str, int] = {}
    for match in filter(None, map(_LAYER.match, names)):
        if int(match["number"]) < last.get(match["list"], 0):
            return False
        last[match["list"]] = int(match["number"])
    return True
