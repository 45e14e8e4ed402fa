"""A dcp folder's `.metadata`, in the form that all releases of torch from 2.10 read.

It has three objects for each of what can be millions of chunks, so those are pickled from templates.
"""

import functools
import pickle
import struct
from typing import Any, NamedTuple

from compat.checkpoint import limits
from compat.checkpoint.containers.dcp_folder import METADATA_NAME
from compat.checkpoint.containers.objects import Foreign, Global, Size
from compat.checkpoint.outputs.dcp_items import Items
from compat.checkpoint.outputs.pickler import Instructions, pickled, recall
from compat.checkpoint.outputs.plan import PlannedFile
from compat.checkpoint.tensors.boxes import Shape
from compat.checkpoint.tensors.lazy import LazyTensor, Mosaic

_METADATA = "torch.distributed.checkpoint.metadata"
_STRIDED = Foreign(Global("torch.serialization", "_get_layout"), ("torch.strided",))
_CONTIGUOUS = Foreign(Global(_METADATA, "_MEM_FORMAT_ENCODING"), (0,))


class Place(NamedTuple):
    """Where one saved object lies in the folder."""

    relative_path: str
    offset: int
    length: int


Places = dict[tuple[str, Shape | None], Place]  # by an item's name and, for a tensor, the corner of a chunk


def planned_metadata(items: Items, places: Places) -> PlannedFile:
    """The folder's index. Each tensor among the items is a `Mosaic` of its chunks."""
    if len(places) > limits.DCP_CHUNKS:
        raise limits.past_limit(f"{limits.DCP_CHUNKS:,} chunks in a dcp folder")
    records, entries = _Records(), {}
    storage_data = [pickle.EMPTY_DICT]
    for name, (_, value) in items.items():
        if isinstance(value, Mosaic):
            chunks = b"".join(records.chunk(corner, chunk.shape) for corner, chunk in value.tiles)
            listed = Instructions(pickle.EMPTY_LIST + pickle.MARK + chunks + pickle.APPENDS)
            fields = {"properties": _properties(value), "size": Size(value.shape), "chunks": listed}
            entries[name] = _torch_object("TensorStorageMetadata", fields)
            stored = [records.stored(name, n, at, places[name, at]) for n, (at, _) in enumerate(value.tiles)]
        else:
            entries[name] = _torch_object("BytesStorageMetadata")
            stored = [records.stored(name, None, None, places[name, None])]
        storage_data.append(pickle.MARK + b"".join(stored) + pickle.SETITEMS)
    origin = _torch_object("StorageMeta", {"checkpoint_id": None, "save_id": None, "load_id": None, "modules": []})
    metadata = {
        "state_dict_metadata": entries,
        "planner_data": {name: path for name, (path, _) in items.items()},
        "storage_data": Instructions(b"".join(storage_data)),
        "storage_meta": origin,
        "version": "1.0.0",
    }
    return PlannedFile.of_bytes(METADATA_NAME, pickled(_torch_object("Metadata", metadata), list(records.shared))[0])


class _Records:
    """Pickles the objects that there are of each chunk. `shared` has the names that they recall, in order."""

    def __init__(self) -> None:
        self.shared: dict[str | Global, bytes] = {}
        self._size = functools.cache(self._new_size)
        self._size_class = self._name(Global("torch", "Size"))
        self._chunk = self._template(Global(_METADATA, "ChunkStorageMetadata"), "offsets", "sizes")
        self._object_index = self._template(Global(_METADATA, "MetadataIndex"), "fqn", "index")
        self._chunk_index = self._template(Global(_METADATA, "MetadataIndex"), "fqn", "index", "offset")
        self._place = self._template(Global("torch.distributed.checkpoint.filesystem", "_StorageInfo"), *Place._fields)

    def chunk(self, corner: Shape, shape: Shape) -> bytes:
        return self._chunk % (self._size(corner), self._size(shape))

    def stored(self, name: str, position: int | None, corner: Shape | None, place: Place) -> bytes:
        """A key of `storage_data`, and its value."""
        if position is None or corner is None:
            index = self._object_index % (self._name(name), pickle.NONE)
        else:
            index = self._chunk_index % (self._name(name), _count(position), self._size(corner))
        return index + self._place % (self._name(place.relative_path), _count(place.offset), _count(place.length))

    def _name(self, name: str | Global) -> bytes:
        if name not in self.shared:
            self.shared[name] = recall(len(self.shared))
        return self.shared[name]

    def _new_size(self, shape: Shape) -> bytes:
        counts = pickle.MARK + b"".join(map(_count, shape)) + pickle.TUPLE
        return self._size_class + counts + pickle.TUPLE1 + pickle.REDUCE

    def _template(self, kind: Global, *fields: str) -> bytes:
        """An object's instructions, with a gap for each field. No slot is as high as the code of `%` yet."""
        start = self._name(kind) + pickle.EMPTY_TUPLE + pickle.NEWOBJ + pickle.EMPTY_DICT + pickle.MARK
        return start + b"".join(self._name(field) + b"%b" for field in fields) + pickle.SETITEMS + pickle.BUILD


def _count(value: int) -> bytes:
    if value < 256:
        return pickle.BININT1 + bytes([value])
    if value < 2**31:
        return pickle.BININT + struct.pack("<i", value)
    return pickle.LONG1 + struct.pack("<Bq", 8, value)


def _torch_object(name: str, state: Any = None) -> Foreign:
    return Foreign(Global(_METADATA, name), by_new=True, state=state)


def _properties(tensor: LazyTensor) -> Foreign:
    return _torch_object("TensorProperties", (Global("torch", tensor.dtype.name), _STRIDED, False, _CONTIGUOUS, False))
