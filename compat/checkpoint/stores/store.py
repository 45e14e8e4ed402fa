"""What the converter needs of a place that keeps files: list, stat, read a range, write and commit."""

import copy
import enum
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import NamedTuple, Protocol, runtime_checkable

from compat.checkpoint.errors import CheckpointError

Pieces = Iterable[bytes | memoryview]  # of a file, in order; one is valid until the next is asked for


class UnreachableError(CheckpointError):
    """A store did not answer, or failed. That says nothing about the file."""

    default_advice = "Check the network and the store's address, and run this again."

    def again(self) -> "UnreachableError":
        """The same refusal for another caller, who may reword it."""
        return copy.copy(self)


class Kind(enum.Enum):
    FILE = enum.auto()
    FOLDER = enum.auto()
    OTHER = enum.auto()  # such as a device or a pipe


class Status(NamedTuple):
    kind: Kind
    size: int
    version: Hashable  # changes when the file is written to


class Reader(Protocol):
    """A file that is open for reading."""

    def read_into(self, offset: int, out: memoryview) -> int:
        """Fill `out` from `offset` on, and return the number of bytes. It is short only at the end of the file."""

    def status(self) -> Status:
        """The status of the very file that is open."""


class StagedFile(Reader, Protocol):
    """A file of an output that is not committed yet. Several threads may use it at once."""

    def resize(self, size: int) -> None:
        """Give the file its final size."""

    def write(self, offset: int, data: memoryview) -> None:
        """Write all of `data`."""

    def release(self, offset: int, count: int) -> None:
        """Say that these bytes will not be touched again, so that they can go to the disk."""

    def sync(self) -> None:
        """Wait until what was written would survive a crash."""


class Manifest(NamedTuple):
    """What a stage has to know of an output."""

    names: Sequence[str]  # of its files, in an order in which they can appear without a part of them opening
    entries: Sequence[str]  # those that a reader opens first; the others are reached from these
    size: int
    is_folder: bool
    is_numbered: bool = False  # all names but the entries have the stage's generation in them
    carried: Callable[[], list[str]] = list  # the files and folders in the destination that stay


class Stage(AbstractContextManager["Stage"], Protocol):
    """The place where one run builds its output. Entering claims it, and leaving removes whatever is left in it."""

    destination: "Location"
    folder: "Location"  # where readers find the staged files, once they are published
    scratch: "Location"  # for what the ranks hand to each other
    token: str  # tells this run's place from any other's
    generation: int  # the number for the names of files that must lie beside an older output's, or 0 for none
    notices: list[str]

    def share(self) -> None:
        """Let other ranks join."""

    def join(self, token: str) -> None:
        """Write into the place that another rank has entered. That rank commits and clears it."""

    def is_shared(self) -> bool:
        """Whether this rank sees the place that it has joined."""

    def prepare(self, manifest: Manifest) -> None:
        """Refuse an output that is known not to fit, or that could not be committed."""

    def commit(self, manifest: Manifest) -> None:
        """Put the output in the destination's place. Its files must be synced and closed."""

    def see_commit(self) -> None:
        """Let this rank see what another has committed."""


@runtime_checkable
class SeekableStage(Stage, Protocol):
    """A stage whose files can be filled in any order, and by several ranks."""

    def open(self, name: str, *, create: bool = False) -> AbstractContextManager[StagedFile]:
        """Open a file for writing. Some mounts upload all of it each time that it is closed."""


@runtime_checkable
class SequentialStage(Stage, Protocol):
    """A stage that takes each file from its start to its end."""

    def upload(self, name: str, size: int, pieces: Pieces) -> None:
        """Send a file of the output. No reader sees it before it is published or committed."""

    def publish(self, name: str) -> None:
        """Show a file that this rank has sent, and check that it arrived. It must be of no use without the entry."""

    def hand_over(self, name: str, size: int, pieces: Pieces) -> None:
        """Put a file into `scratch`."""

    def abandon(self) -> None:
        """Drop what this rank has sent and not published."""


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

    def stage(self, destination: "Location", require_free: Callable[[], None]) -> Stage:
        """A stage for one output. `require_free` refuses a destination that may not be replaced."""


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
