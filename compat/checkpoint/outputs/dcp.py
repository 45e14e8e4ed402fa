"""A folder for torch.distributed.checkpoint.

torch's writer holds every tensor in memory, and newer releases write a `.metadata` that older ones cannot read.
This writes the form that all releases from 2.10 read.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from compat.checkpoint.containers.dcp_folder import DATA_SUFFIX, METADATA_NAME
from compat.checkpoint.containers.objects import Foreign, Global, Size
from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.errors import UnsupportedError
from compat.checkpoint.outputs.archive import Archive
from compat.checkpoint.outputs.dcp_optimizer import completed_for_dcp
from compat.checkpoint.outputs.pickler import pickled
from compat.checkpoint.outputs.plan import Frames, OutputPlan, PlannedFile
from compat.checkpoint.tensors.boxes import Box, tiles
from compat.checkpoint.tensors.lazy import LazyTensor, Span

CHUNK_BYTES = 32 * 2**20  # dcp.load reads a whole chunk to get any part of it
_DATA_NAME = f"__0_0{DATA_SUFFIX}"
_ALIGNMENT = 64

KeyPath = tuple[str | int, ...]


def dcp_tree(checkpoint: Checkpoint) -> dict[str, Any]:
    tree: dict[str, Any] = {"model": dict(checkpoint.state_dict())}
    if (optimizer := completed_for_dcp(checkpoint)) is not None:
        tree["optimizer"] = optimizer.state_dict(positional=False, with_param_names=True)
    return tree | {"extra": checkpoint.extra}


def dcp_items(tree: dict[str, Any]) -> dict[str, tuple[KeyPath, Any]]:
    """What the folder stores under each name, with its place in the tree."""
    items: dict[str, tuple[KeyPath, Any]] = {}
    for key, value in tree.items():
        for path, leaf in [((key,), value)] if key == "extra" else _leaves(value, (key,)):
            name = ".".join(map(str, path))
            if items.setdefault(name, (path, leaf))[0] != path:
                raise UnsupportedError(f"two items would both be called {name} in dcp", advice="Convert to pt.")
    return items


def stored_items(tree: dict[str, Any]) -> dict[str, tuple[KeyPath, Any]]:
    return dcp_items(tree) | _unflattened(tree)


def _unflattened(tree: dict[str, Any]) -> dict[str, tuple[KeyPath, Any]]:
    """A value that flattening would change goes in once more, as one item. Stock `dcp.load` passes over it."""
    holders: dict[KeyPath, dict[str, Any]] = {("model",): tree["model"]}
    if (optimizer := tree.get("optimizer")) is not None:
        holders |= {("optimizer", "state", name): entry for name, entry in optimizer["state"].items()}
        holders |= {("optimizer", "param_groups", i): group for i, group in enumerate(optimizer["param_groups"])}
    found = (((*path, str(key)), value) for path, holder in holders.items() for key, value in holder.items())
    # Under its plain name, stock `dcp.load` would take the folder for one of torch 2.3.
    return {".".join(map(str, path)) + " (whole)": (path, value) for path, value in found if _is_changed(value)}


def _is_changed(value: Any) -> bool:
    if isinstance(value, dict):
        return not value or any(not isinstance(key, str) or _is_changed(item) for key, item in value.items())
    return isinstance(value, list) and any(map(_is_changed, value))


def plan_dcp(checkpoint: Checkpoint) -> OutputPlan:
    tree, folder = dcp_tree(checkpoint), _Folder()
    for name, (path, leaf) in stored_items(tree).items():
        folder.add(name, path, leaf)
    extents = [extent for archive in folder.archives for extent in archive.extents]
    files = [
        PlannedFile(_DATA_NAME, folder.size, extents, folder.frames),
        PlannedFile.of_bytes(METADATA_NAME, folder.metadata()),
    ]
    return OutputPlan(files, METADATA_NAME, tree, is_folder=True)


def _leaves(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """As torch flattens a state dict: through every dict, and through lists that hold tensors or dicts."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _leaves(member, (*path, str(key)))
    elif isinstance(value, list) and _is_nested(value):
        for position, member in enumerate(value):
            yield from _leaves(member, (*path, position))
    else:
        yield path, value


def _is_nested(values: list) -> bool:
    return any(isinstance(v, dict | LazyTensor) or (isinstance(v, list) and _is_nested(v)) for v in values)


def _torch_object(name: str, state: Any = None, module: str = "metadata") -> Foreign:
    return Foreign(Global(f"torch.distributed.checkpoint.{module}", name), by_new=True, state=state)


class _Folder:
    def __init__(self) -> None:
        self.archives: list[Archive] = []
        self.size = 0
        self._chunks: dict[int, list[tuple[Box, Foreign]]] = {}  # by tensor: tied names share their bytes
        self._entries: dict[str, Foreign] = {}
        self._paths: dict[str, KeyPath] = {}
        self._places: dict[Foreign, Foreign] = {}

    def add(self, name: str, path: KeyPath, value: Any) -> None:
        self._paths[name] = path
        if not isinstance(value, LazyTensor):
            self._entries[name] = _torch_object("BytesStorageMetadata")
            self._places[_torch_object("MetadataIndex", {"fqn": name, "index": None})] = self._store(value)
            return
        if id(value) not in self._chunks:
            pieces = tiles(value.shape, CHUNK_BYTES // value.dtype.itemsize)
            self._chunks[id(value)] = [(box, self._store(Span(value, box[1], start))) for start, box in pieces]
        chunks = []
        for index, ((offsets, sizes), place) in enumerate(self._chunks[id(value)]):
            chunks.append(_torch_object("ChunkStorageMetadata", {"offsets": Size(offsets), "sizes": Size(sizes)}))
            self._places[_torch_object("MetadataIndex", {"fqn": name, "index": index, "offset": Size(offsets)})] = place
        fields = {"properties": _properties(value), "size": Size(value.shape), "chunks": chunks}
        self._entries[name] = _torch_object("TensorStorageMetadata", fields)

    def _store(self, value: Any) -> Foreign:
        archive = Archive(value, self.size + -self.size % _ALIGNMENT)
        self.archives.append(archive)
        self.size = archive.start + archive.size
        place = {"relative_path": _DATA_NAME, "offset": archive.start, "length": archive.size}
        return _torch_object("_StorageInfo", place, "filesystem")

    def frames(self, checksums: Sequence[int]) -> Frames:
        remaining = iter(checksums)
        for archive in self.archives:
            yield from archive.frames(list(itertools.islice(remaining, len(archive.extents))))

    def metadata(self) -> bytes:
        fields = {"state_dict_metadata": self._entries, "planner_data": self._paths, "storage_data": self._places}
        origin = _torch_object("StorageMeta", {"checkpoint_id": None, "save_id": None, "load_id": None, "modules": []})
        return pickled(_torch_object("Metadata", {**fields, "storage_meta": origin, "version": "1.0.0"}))[0]


_STRIDED = Foreign(Global("torch.serialization", "_get_layout"), ("torch.strided",))
_CONTIGUOUS = Foreign(Global("torch.distributed.checkpoint.metadata", "_MEM_FORMAT_ENCODING"), (0,))


def _properties(tensor: LazyTensor) -> Foreign:
    return _torch_object("TensorProperties", (Global("torch", tensor.dtype.name), _STRIDED, False, _CONTIGUOUS, False))
