"""The stage: the hidden place where one run builds its output, before the commit puts it at the destination.

    HOME/                       shared by all runs with this destination, such as .model.pt.partial
    HOME/NUMBER/                one run's scratch folder
    HOME/NUMBER/new/            its output
    HOME/NUMBER/old/            the files that it replaces, until the commit is done
    HOME/NUMBER/changes.json    what the commit does, for as long as it does it

`local_stage.py` and `remote_stage.py` have the two kinds, and `commit.py` the commit that they share.
"""

import abc
import hashlib
import os
import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from compat.checkpoint.stores.store import Location, Reader

Pieces = Iterable[bytes | memoryview]  # of a file, in order; one is valid until the next is asked for

HOME_INSIDE = ".compat.partial"  # the home of an output whose folder exists, and may be another disk's
NEW, OLD = "new", "old"
_LEAST_NUMBER = 10**11
_LONGEST_NAME = 200


class Claim(NamedTuple):
    """What a run asks of a store before it starts."""

    destination: Location
    is_folder: bool
    require_free: Callable[[], None]  # called if something is at the destination; it refuses what has to stay


class Manifest(NamedTuple):
    """What a stage has to know of an output."""

    names: Sequence[str]  # of its files, in the order in which they appear; no reader opens it without the last
    size: int
    # From the names in the destination's folder to those that this output replaces, the one that readers open first.
    replaced: Callable[[Sequence[str]], list[str]]
    is_numbered: bool = False  # all names but the last have the stage's generation in them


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


def home_beside(target: Location) -> Location:
    name = target.name
    if len(os.fsencode(name)) >= _LONGEST_NAME:
        name = hashlib.sha256(os.fsencode(name)).hexdigest()
    return target.with_name(f".{name}.partial")


def new_run_number() -> int:
    """A number for one run. It is random, because no lock keeps two runs from taking the same next one."""
    return _LEAST_NUMBER + secrets.randbelow(9 * _LEAST_NUMBER)


class Stage(AbstractContextManager["Stage"]):
    """One run's place. Entering claims it, and leaving removes whatever is left in it."""

    target: Location  # the destination, behind any link
    scratch: Location  # the run's own folder
    folder: Location  # where the read-back finds the output's files
    recovers: bool = False  # the next run can tell that this one is dead, and then finishes or undoes its commit
    generation: int  # the number for the names of files that must lie beside an older output's, or 0 for none

    def __init__(self, claim: Claim) -> None:
        """It looks at nothing yet: a mount would remember that a name is missing, which another rank then makes."""
        self.claim, self.destination = claim, claim.destination
        self.notices: list[str] = []

    @property
    def staged(self) -> Location:
        """The folder in which files wait for the commit. The ranks also leave files for each other there."""
        return self.scratch / NEW

    @property
    @abc.abstractmethod
    def token(self) -> str:
        """What another rank needs to join this run."""

    @abc.abstractmethod
    def join(self, token: str) -> bool:
        """Write into the place that another rank has entered, and tell whether this rank sees that place."""

    @abc.abstractmethod
    def prepare(self, manifest: Manifest) -> None:
        """Refuse an output that is known not to fit, or that could not be committed."""

    @abc.abstractmethod
    def commit(self, manifest: Manifest) -> None:
        """Put the output at the destination. Its files must be synced and closed."""

    @abc.abstractmethod
    def see_commit(self) -> None:
        """Let this rank see what another has committed."""

    # What `commit.py` is made of.

    @abc.abstractmethod
    def other_runs(self) -> list[Location]:
        """The scratch folders of other runs with this destination, which may be live ones."""

    @abc.abstractmethod
    def publish(self, name: str) -> None:
        """Move a file of the output into the destination's folder, in one step and over any of that name."""

    @abc.abstractmethod
    def is_published(self, name: str) -> bool:
        """Whether the destination has this file of the output, after a `publish` that was cut short."""

    @abc.abstractmethod
    def move(self, source: Location, target: Location) -> None:
        """Give a file another path."""

    @abc.abstractmethod
    def put(self, file: Location, data: bytes) -> None:
        """Write a small file."""

    @abc.abstractmethod
    def remove(self, file: Location) -> None:
        """Delete a file, if it is there."""


class SeekableStage(Stage):
    """A stage whose files can be filled in any order, and by several ranks."""

    @abc.abstractmethod
    def open(self, name: str, *, create: bool = False) -> AbstractContextManager[StagedFile]:
        """Open a file for writing. Some mounts upload all of it each time that it is closed."""


class SequentialStage(Stage):
    """A stage that takes each file from its start to its end."""

    @abc.abstractmethod
    def upload(self, name: str, size: int, pieces: Pieces) -> None:
        """Send a file of the output, and check that the store has it. No reader opens it before the commit."""

    @abc.abstractmethod
    def hand_over(self, name: str, size: int, pieces: Pieces) -> None:
        """Leave a file in `staged` for another rank."""
