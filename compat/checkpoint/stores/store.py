"""What the converter needs of a place that keeps files: list, stat and read a range. `stage.py` has the writing."""

import enum
import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import NamedTuple, Protocol

from compat.checkpoint.errors import CheckpointError


class UnreachableError(CheckpointError):
    """A store did not answer, or failed. That says nothing about the file."""

    default_advice = "Check the network and the store's address, and run this again."


class Kind(enum.Enum):
    """What is at a path."""

    FILE = enum.auto()
    FOLDER = enum.auto()
    OTHER = enum.auto()  # such as a device or a pipe


class Status(NamedTuple):
    """What a store knows about a file or a folder without reading it."""

    kind: Kind
    size: int
    version: Hashable  # changes when the file is written to


class Reader(Protocol):
    """A file that is open for reading."""

    def read_into(self, offset: int, out: memoryview) -> int:
        """Fill `out` from `offset` on, and return the number of bytes. It is short only at the end of the file."""

    def status(self) -> Status:
        """The status of the very file that is open."""


class Store(Protocol):
    """A place that keeps files. Its methods raise `OSError` as the functions of `os` do."""

    @property
    def is_remote(self) -> bool:
        """Whether a short read far from the last one costs a request."""

    def spell(self, path: PurePath) -> str:
        """The path as a user would type it."""

    def status(self, path: PurePath) -> Status:
        """What is at a path, behind any link."""

    def is_link(self, path: PurePath) -> bool:
        """Whether the path itself is a symbolic link."""

    def absolute(self, path: PurePath) -> PurePath:
        """The path from the store's root, with its links as they are."""

    def resolved(self, path: PurePath) -> PurePath:
        """The path from the store's root, with its links followed."""

    def is_same(self, path: PurePath, other: PurePath) -> bool:
        """Whether replacing what is at one path would replace what is at the other."""

    def names(self, folder: PurePath) -> list[str]:
        """The names in a folder."""

    def glob(self, pattern: PurePath) -> Iterator[PurePath]:
        """The paths that match a pattern, in which `**` stands for any folders."""

    def open(self, path: PurePath) -> AbstractContextManager[Reader]:
        """Open a file for reading."""

    def forget(self) -> None:
        """Ask afresh from now on, if the store remembers what it has seen."""

    def expect_tensors(self, files: Sequence[PurePath]) -> None:
        """Say that the structure of these files has been read, so that reading ahead pays from now on."""

    def changed_files(self, files: Sequence[PurePath]) -> list[PurePath]:
        """Those that have changed since they were read, where their readers could not tell."""


@functools.total_ordering
@dataclass(frozen=True)
class Location:
    """A path in a store. It is no `os.PathLike`, so that nothing takes a remote file for a local one."""

    store: Store = field(repr=False)
    path: PurePath

    def __str__(self) -> str:
        return self.store.spell(self.path)

    def __lt__(self, other: "Location") -> bool:
        return self.path < other.path if self.store == other.store else str(self) < str(other)

    def __truediv__(self, name: str) -> "Location":
        return Location(self.store, self.path / name)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def suffix(self) -> str:
        return self.path.suffix

    @property
    def parent(self) -> "Location":
        return Location(self.store, self.path.parent)

    def upwards(self) -> Iterator["Location"]:
        """This path, and every folder above it."""
        yield self
        yield from (Location(self.store, path) for path in self.path.parents)

    def with_name(self, name: str) -> "Location":
        return self.parent / name

    def absolute(self) -> "Location":
        return Location(self.store, self.store.absolute(self.path))

    def resolved(self) -> "Location":
        return Location(self.store, self.store.resolved(self.path))

    def is_within(self, folder: "Location") -> bool:
        """Whether this is the folder or lies below it, as both are spelled."""
        return self.store == folder.store and self.path.is_relative_to(folder.path)

    def is_same(self, other: "Location") -> bool:
        return self.store == other.store and self.store.is_same(self.path, other.path)

    def status(self) -> Status:
        return self.store.status(self.path)

    def kind(self) -> Kind | None:
        """What is here, or None where nothing can be found."""
        try:
            return self.status().kind
        except (OSError, ValueError):
            return None

    def is_file(self) -> bool:
        return self.kind() is Kind.FILE

    def is_folder(self) -> bool:
        return self.kind() is Kind.FOLDER

    def is_link(self) -> bool:
        return self.store.is_link(self.path)

    def exists(self) -> bool:
        """Whether the name is taken, if only by a link that leads nowhere."""
        return self.kind() is not None or self.is_link()

    def names(self) -> list[str]:
        return sorted(self.store.names(self.path))

    def glob(self) -> Iterator["Location"]:
        return (Location(self.store, path) for path in self.store.glob(self.path))


def by_store(files: Iterable[Location]) -> Iterable[tuple[Store, list[PurePath]]]:
    """Stores that are equal may each have seen other things, so they count as different here."""
    groups: dict[int, tuple[Store, list[PurePath]]] = {}
    for file in files:
        groups.setdefault(id(file.store), (file.store, []))[1].append(file.path)
    return groups.values()
