"""A folder that torch.distributed.checkpoint wrote, as the nested state dict that was saved."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from compat.checkpoint.containers import dcp_ranks, kinds
from compat.checkpoint.containers.dcp_data import Chunk, SavedDataFiles
from compat.checkpoint.containers.dcp_index import Index, IndexReader, KeyPath, TensorEntry
from compat.checkpoint.containers.objects import TextKeyed
from compat.checkpoint.errors import DamagedError, MismatchError, MissingError, blaming
from compat.checkpoint.plumbing.garbage_collection import collector_paused
from compat.checkpoint.policy import limits
from compat.checkpoint.stores import Location
from compat.checkpoint.tensors.boxes import Box, tile_exactly
from compat.checkpoint.tensors.lazy import LazyTensor, Mosaic
from compat.checkpoint.tensors.storage import SourceFile

METADATA_NAME = ".metadata"
DATA_SUFFIX = ".distcp"


class DcpFolder(NamedTuple):
    """What a dcp folder holds."""

    tree: dict[str, Any]
    kind: kinds.ContainerKind
    files: list[SourceFile]  # all but the index that was named
    differs_at: list[KeyPath]  # the items that the ranks have differently
    writers: int  # the number of ranks that saved


def is_index(name: str) -> bool:
    return name == METADATA_NAME or dcp_ranks.RANK_INDEX.fullmatch(name) is not None


def is_member(name: str) -> bool:
    """Whether a file of this name is read only through the index of its folder."""
    return name.endswith(DATA_SUFFIX) or dcp_ranks.RANK_INDEX.fullmatch(name) is not None


def read_dcp(file: SourceFile, members: list[str]) -> DcpFolder:
    """`file` is the folder's `.metadata`, or that of any one rank. `members` are the names of its other files."""
    folder, is_per_rank = file.path.parent, file.path.name != METADATA_NAME
    paths = dcp_ranks.rank_indexes(folder, [file.path.name, *members]) if is_per_rank else [file.path]
    indexes = [file if path.name == file.path.name else SourceFile(path) for path in paths]
    reader, items, current = IndexReader(indexes), _Items(SavedDataFiles(folder), is_per_rank), file
    try:
        with collector_paused():
            for current in indexes:
                with blaming(current.path):
                    items.add(reader.read(current), current.path)
            tree = nested((path, items.value(name)) for name, path in items.paths.items())
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise DamagedError(f"is corrupt ({type(error).__name__}: {str(error)[:100]})", file=current.path) from None
    files = [index for index in indexes if index is not file]
    files += [data_file.source for data_file in items.data.by_name.values()]
    writers = max(dcp_ranks.writers_of(member.path.name for member in files), default=0) + 1
    kind = kinds.DCP_SAFETENSORS if items.has_bare_chunks else kinds.DCP
    return DcpFolder(tree, kind, files, [items.paths[name] for name in items.disputed], writers)


class _Items:
    """What the indexes of a folder list, put together."""

    def __init__(self, data: SavedDataFiles, is_per_rank: bool) -> None:
        self.data, self._is_per_rank = data, is_per_rank
        self.paths: dict[str, KeyPath] = {}
        self.disputed: dict[str, Location] = {}  # with the index of the first rank that differs
        self.has_bare_chunks = False
        self._objects: dict[str, Any] = {}
        self._tensors: dict[str, tuple[TensorEntry, dict[Box, Chunk]]] = {}

    def add(self, index: Index, file: Location) -> None:
        for name, entry in index.entries.items():
            is_new = name not in self.paths
            if self.paths.setdefault(name, index.paths[name]) != index.paths[name]:
                raise dcp_ranks.not_copies(name, file)
            if not is_new and (entry is None) != (name in self._objects):
                raise dcp_ranks.not_copies(name, file)
            if entry is None:
                self._add_object(name, index, file)
            else:
                self._add_tensor(name, entry, index, file)

    def _add_object(self, name: str, index: Index, file: Location) -> None:
        place = index.places[name, None]
        value = self.data.holding(place).read_object(place)
        if self._objects.setdefault(name, value) is not value:
            self._compare(name, self._objects[name], value, file)

    def _add_tensor(self, name: str, entry: TensorEntry, index: Index, file: Location) -> None:
        known, chunks = self._tensors.setdefault(name, (entry._replace(chunks=[]), {}))
        if (known.dtype, known.shape) != (entry.dtype, entry.shape):
            self.disputed.setdefault(name, file)
            return
        for box in entry.chunks:
            if 0 not in box[1]:
                place = index.places[name, box[0]]
                chunk = Chunk(name, entry.dtype, box, self.data.holding(place), place)
                if chunks.setdefault(box, chunk) is not chunk:
                    self._compare(name, chunks[box], chunk, file)
        self.has_bare_chunks |= bool(chunks) and next(reversed(chunks.values())).is_bare

    def _compare(self, name: str, first: Any, other: Any, file: Location) -> None:
        if not self._is_per_rank:
            raise ValueError(f"the chunks of {name} do not cover it")
        if name not in self.disputed and not dcp_ranks.are_copies(first, other):
            self.disputed[name] = file

    def value(self, name: str) -> Any:
        file = self.disputed.get(name)
        if name in self._objects:
            if file is not None and _is_of_an_optimizer(self.paths[name]):
                raise dcp_ranks.not_copies(name, file)
            return self._objects[name]
        tensor = self._tensor(name)
        return tensor if file is None else dcp_ranks.Disputed(name, tensor, file)

    def _tensor(self, name: str) -> LazyTensor:
        entry, chunks = self._tensors.pop(name)
        places = [chunk.place for chunk in chunks.values() if not chunk.is_bare]
        if len(set(places)) < len(places):
            raise ValueError(f"two chunks of {name} have one place")
        if tile_exactly(chunks, entry.shape):
            return Mosaic(entry.dtype, entry.shape, [(box[0], chunks[box]) for box in sorted(chunks)])
        if not self._is_per_rank:
            raise ValueError(f"the chunks of {name} do not cover it")
        if sum(chunk.nbytes for chunk in chunks.values()) < LazyTensor(entry.dtype, entry.shape).nbytes:
            advice = "Put every rank's files into one folder."
            raise MissingError(f"the last ranks' files are missing: the others hold only part of {name}", advice=advice)
        advice = "If the folder was written twice, remove the older save's files."
        raise MismatchError(f"the ranks' chunks of {name} overlap", advice=advice)


def _is_of_an_optimizer(path: KeyPath) -> bool:
    return "param_groups" in path or ("state" in path and path[-1] == "step")


def nested(items: Iterable[tuple[KeyPath, Any]]) -> dict[str, Any]:
    """The tree that has each value at its path."""
    tree: dict[str, Any] = {}
    positions = 0
    for path, value in items:
        positions += _insert(tree, path, value, limits.PICKLE_CONTAINERS - positions)
    return tree


def _insert(tree: Any, path: KeyPath, value: object, room: int) -> int:
    """Returns how many positions the lists gained. One number in a path could ask for any amount of them."""
    if len(path) > limits.NESTING:
        raise limits.past_limit(f"{limits.NESTING} levels of nesting")
    gained = 0
    for key, following in zip(path, [*path[1:], None], strict=True):
        if isinstance(key, int):
            if key < 0:
                raise ValueError("impossible path")
            gained += max(key + 1 - len(tree), 0)
            if gained > room:
                raise limits.past_limit(f"{limits.PICKLE_CONTAINERS:,} items in the lists of a dcp folder")
            tree.extend([None] * (key + 1 - len(tree)))
        else:
            tree.setdefault(key, None)
        if following is None:
            tree[key] = value
        elif tree[key] is None:
            tree[key] = [] if isinstance(following, int) else TextKeyed()
        tree = tree[key]
    return gained
