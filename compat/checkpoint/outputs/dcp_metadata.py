"""A dcp folder's `.metadata`, in the form that all releases of torch from 2.10 read.

It has three objects for each of what can be millions of chunks, so those are pickled from templates.
"""

import functools
import itertools
import pickle
import struct
from typing import Any, NamedTuple

from compat.checkpoint.containers.dcp_folder import METADATA_NAME
from compat.checkpoint.containers.objects import Foreign, Global
from compat.checkpoint.outputs.dcp_items import Items
from compat.checkpoint.outputs.pickler import Instructions, pickled, recall
from compat.checkpoint.outputs.plan import PlannedFile
from compat.checkpoint.policy import limits
from compat.checkpoint.tensors.boxes import Shape
from compat.checkpoint.tensors.lazy import Mosaic

_METADATA = "torch.distributed.checkpoint.metadata"
_MOST_SHARED_SHAPES = 100_000


class Placement(NamedTuple):
    """Where one saved object lies in the folder."""

    relative_path: str
    offset: int
    length: int


Places = dict[tuple[str, Shape | None], Placement]  # by an item's name and, for a tensor, the corner of a chunk


def planned_metadata(items: Items, places: Places) -> PlannedFile:
    """The folder's index. Each tensor among the items is a `Mosaic` of its chunks."""
    if len(places) > limits.DCP_CHUNKS:
        raise limits.past_limit(f"{limits.DCP_CHUNKS:,} chunks in a dcp folder")
    records = _Records()
    entries: dict[str, Instructions | Foreign] = {}
    storage_data = [pickle.EMPTY_DICT]
    for name, (_, value) in items.items():
        if isinstance(value, Mosaic):
            entries[name] = records.tensor(value)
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
    """Pickles the objects that there are of each tensor and chunk. `shared` has what they recall, in order."""

    def __init__(self) -> None:
        self.shared: dict[str | Global | Instructions, bytes] = {}
        self._size, self._properties = functools.cache(self._new_size), functools.cache(self._new_properties)
        self._size_class, self._shapes = self._name(Global("torch", "Size")), itertools.count()
        self._tensor = self._template(Global(_METADATA, "TensorStorageMetadata"), "properties", "size", "chunks")
        self._chunk = self._template(Global(_METADATA, "ChunkStorageMetadata"), "offsets", "sizes")
        self._object_index = self._template(Global(_METADATA, "MetadataIndex"), "fqn", "index")
        self._chunk_index = self._template(Global(_METADATA, "MetadataIndex"), "fqn", "index", "offset")
        self._place = self._template(
            Global("torch.distributed.checkpoint.filesystem", "_StorageInfo"), *Placement._fields
        )

    def tensor(self, tensor: Mosaic) -> Instructions:
        chunks = b"".join(self._chunk % (self._size(corner), self._size(tile.shape)) for corner, tile in tensor.tiles)
        listed = pickle.EMPTY_LIST + pickle.MARK + chunks + pickle.APPENDS
        return Instructions(self._tensor % (self._properties(tensor.dtype.name), self._size(tensor.shape), listed))

    def stored(self, name: str, position: int | None, corner: Shape | None, place: Placement) -> bytes:
        """A key of `storage_data`, and its value."""
        if position is None or corner is None:
            index = self._object_index % (self._name(name), pickle.NONE)
        else:
            index = self._chunk_index % (self._name(name), _count(position), self._size(corner))
        return index + self._place % (self._name(place.relative_path), _count(place.offset), _count(place.length))

    def _name(self, name: str | Global | Instructions) -> bytes:
        if name not in self.shared:
            self.shared[name] = recall(len(self.shared))
        return self.shared[name]

    def _new_size(self, shape: Shape) -> bytes:
        counts = pickle.MARK + b"".join(map(_count, shape)) + pickle.TUPLE
        size = _call(self._size_class, counts)
        return self._name(Instructions(size)) if next(self._shapes) < _MOST_SHARED_SHAPES else size

    def _new_properties(self, dtype: str) -> bytes:
        """The state is the dtype, the layout, `requires_grad`, the memory format and `pin_memory`."""
        strided = _call(self._name(Global("torch.serialization", "_get_layout")), self._name("torch.strided"))
        contiguous = _call(self._name(Global(_METADATA, "_MEM_FORMAT_ENCODING")), _count(0))
        state = self._name(Global("torch", dtype)) + strided + pickle.NEWFALSE + contiguous + pickle.NEWFALSE
        new = self._name(Global(_METADATA, "TensorProperties")) + pickle.EMPTY_TUPLE + pickle.NEWOBJ
        return self._name(Instructions(new + pickle.MARK + state + pickle.TUPLE + pickle.BUILD))

    def _template(self, kind: Global, *fields: str) -> bytes:
        """An object's instructions, with a gap for each field. No slot is as high as the code of `%` yet."""
        start = self._name(kind) + pickle.EMPTY_TUPLE + pickle.NEWOBJ + pickle.EMPTY_DICT + pickle.MARK
        return start + b"".join(self._name(field) + b"%b" for field in fields) + pickle.SETITEMS + pickle.BUILD


def _call(function: bytes, argument: bytes) -> bytes:
    return function + argument + pickle.TUPLE1 + pickle.REDUCE


def _count(value: int) -> bytes:
    if value < 256:
        return pickle.BININT1 + bytes([value])
    if value < 2**31:
        return pickle.BININT + struct.pack("<i", value)
    return pickle.LONG1 + struct.pack("<Bq", 8, value)


def _torch_object(name: str, state: Any = None) -> Foreign:
    return Foreign(Global(_METADATA, name), by_new=True, state=state)
