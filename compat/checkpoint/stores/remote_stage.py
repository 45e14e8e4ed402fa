"""A store shows one file at a time, and has no locks. So all files wait, and nothing opens until the last is shown.

NAME/__0_GENERATION.distcp           beside the old data, until the new index is in place
.NAME.partial/GENERATION/running     says that files with this number may belong to a live run
.NAME.partial/GENERATION/...         what the ranks hand to each other, and files that wait to be renamed
"""

import contextlib
import itertools
import re
import secrets
from collections.abc import Callable, Iterator
from pathlib import PurePath, PurePosixPath

from compat.checkpoint.errors import CheckpointError, DestinationError, listing, writing_to
from compat.checkpoint.stores import uploads
from compat.checkpoint.stores.driver import CREDENTIALS_ADVICE, DeniedError, Driver
from compat.checkpoint.stores.store import Kind, Location, Manifest, Pieces, UnreachableError
from compat.checkpoint.stores.uploads import Upload

_MARKER = "running"
_LEAST_GENERATION = 10**11  # random, because no lock keeps two runs from taking the same next number
_IN_PLACE = "it can neither rename a file nor hold one back until it is whole"
_ELSEWHERE = "Choose a URL that is free, or delete what is at this one first."


class RemoteStage:
    """A `SequentialStage`."""

    def __init__(self, destination: Location, require_free: Callable[[], None], driver: Driver) -> None:
        self.destination = self.folder = destination
        self._require_free, self._driver, self._forget = require_free, driver, destination.store.forget
        self.notices: list[str] = []
        self._home = destination.with_name(f".{destination.name}.partial")
        self._manifest: Manifest | None = None
        self._waiting: dict[str, tuple[Upload, int]] = {}
        self._published: list[PurePath] = []
        self._new_folders: list[PurePath] = []
        self._is_committing = self._is_committed = False

    def join(self, token: str) -> None:
        generation, way = token.split()
        self.token, self.generation, self._way = token, int(generation), uploads.WAYS[way]
        self.scratch = self._home / generation

    def is_shared(self) -> bool:
        self._forget()
        return (self.scratch / _MARKER).is_file()

    def share(self) -> None:
        with self._reporting():
            uploads.put(self._driver, self.scratch.path / _MARKER, b"A run is writing here, or was killed.\n")

    def see_commit(self) -> None:
        self._forget()

    def __enter__(self) -> "RemoteStage":
        generation = _LEAST_GENERATION + secrets.randbelow(9 * _LEAST_GENERATION)
        self.join(f"{generation} {Upload.__name__}")
        with contextlib.ExitStack() as stack, self._reporting():
            self._require_writable()
            self._look()
            if self._present or not self._leftovers:
                self._require_free()
            self._new_folders = self._missing_folders()
            stack.callback(self.__exit__)
            self.join(f"{generation} {uploads.best_way(self._driver, self.scratch.path).__name__}")
            self._require_replaceable()
            self._name_leftovers()
            stack.pop_all()
        return self

    def _require_writable(self) -> None:
        if self._driver.is_web or self._driver.is_chain:
            advice = "Give a local path, or the URL of a store that takes uploads, such as s3://bucket/name."
            raise DestinationError("is a web address or a chain of URLs, and these are only read", advice=advice)
        if len(self.destination.path.parts) <= (2 if self._driver.has_buckets else 1):
            raise DestinationError("is the top of its store", advice="Add a name for the output to the URL.")

    def _missing_folders(self) -> list[PurePath]:
        paths = [] if self._driver.has_buckets else [self.destination.path, *self.destination.path.parents]
        return list(itertools.takewhile(lambda path: not Location(self.destination.store, path).exists(), paths))

    def _look(self) -> None:
        """See what is at the destination now. The files of other runs that have not ended do not count."""
        self._forget()
        try:
            names = self.destination.names() if self.destination.status().kind is Kind.FOLDER else []
        except FileNotFoundError:
            names = []
        try:  # after the files, because a run makes its marker before them
            self._other_runs = [name for name in self._home.names() if name != str(self.generation)]
        except FileNotFoundError:
            self._other_runs = []
        runs = {*self._other_runs, str(self.generation)}
        self._leftovers = [name for name in names if not runs.isdisjoint(re.findall("[0-9]+", name))]
        own = () if self._way.keeps_older_file else self._waiting
        self._present = [name for name in names if name not in self._leftovers and name not in own]

    def _require_replaceable(self) -> None:
        if not self._way.keeps_older_file and self.destination.is_file():
            raise _not_atomic(_IN_PLACE)

    def _name_leftovers(self) -> None:
        if self._other_runs:
            left = [*(self._home / name for name in self._other_runs), *self._leftovers]
            self.notices.append(
                f"Another run is writing here too, or was killed and left {listing(left, None)}. A store has no locks "
                f"to tell which, so that stays. Once no run is left, delete {self._home}: the next run clears the rest."
            )

    def prepare(self, manifest: Manifest) -> None:
        self._manifest = manifest
        with self._reporting():
            self._replaced(manifest)
        if manifest.is_numbered:
            self.share()

    def _replaced(self, manifest: Manifest) -> list[str]:
        """The files that go when this output is in place. Refuses if a reader could find a mixture meanwhile."""
        if self.destination.is_file() if manifest.is_folder else self.destination.is_folder():
            raise _not_atomic("a file and a folder cannot take each other's place")
        kept = set(manifest.carried())
        old = [name for name in self._present if name not in kept]
        if old and not manifest.is_numbered:
            raise _not_atomic(f"its files, such as {old[0]}, would be replaced one by one")
        suffixes = {PurePosixPath(name).suffix for name in manifest.names if name not in manifest.entries}
        if foreign := [name for name in old if PurePosixPath(name).suffix not in suffixes]:
            if not set(manifest.entries) <= set(foreign):
                raise _not_atomic(f"{foreign[0]} is of another format, and would lie beside the new files")
            if not self._way.keeps_older_file:
                raise _not_atomic(_IN_PLACE)
        return [name for name in old if name not in manifest.names]

    def upload(self, name: str, size: int, pieces: Pieces) -> None:
        is_whole_output = self._manifest is not None and not self._manifest.is_folder
        self._send(name, self.destination.path if is_whole_output else self.destination.path / name, size, pieces)

    def hand_over(self, name: str, size: int, pieces: Pieces) -> None:
        self._send(name, self.scratch.path / name, size, pieces)
        self.publish(name)

    def _send(self, name: str, target: PurePath, size: int, pieces: Pieces) -> None:
        upload = self._way(self._driver, target, self.scratch.path / f"new-{name}")
        self._waiting[name] = upload, size
        try:
            with self._reporting():
                upload.send(size, pieces)
        except BaseException:
            self._waiting.pop(name)[0].discard()
            raise

    def publish(self, name: str) -> None:
        upload, size = self._waiting[name]
        with self._reporting():
            upload.publish()
            del self._waiting[name]
            self._published.append(upload.target)
            uploads.require_size(self._driver, upload.target, size)
        self._forget()

    def commit(self, manifest: Manifest) -> None:
        with self._reporting():
            self._look()
            if self._present or (self._way.keeps_older_file and self.destination.is_file()):
                self._require_free()
            replaced = self._replaced(manifest)
        *others, last = (name for name in manifest.names if name in self._waiting)
        for name in others:
            self.publish(name)
        self._is_committing = True
        try:
            self.publish(last)
        except UnreachableError as error:
            error.advice = f"The store has the old output or the whole new one. {error.advice}"
            raise
        self._is_committed = True
        if stuck := [name for name in replaced if not uploads.remove(self._driver, self.destination.path / name)]:
            self.notices.append(f"Could not delete {listing(stuck, None)}, which belonged to the older checkpoint.")

    def abandon(self) -> None:
        while self._waiting:
            self._waiting.popitem()[1][0].discard()

    def __exit__(self, *failure: object) -> None:
        """After a commit that got no answer, the new files may be in use. So they stay, and their marker too."""
        self.abandon()
        self._forget()
        with contextlib.suppress(CheckpointError, OSError):
            is_clear = self._is_committed or (not self._is_committing and self._withdraw())
            for name in self._driver.entries(self.scratch.path):
                if is_clear or name != _MARKER:
                    uploads.remove(self._driver, self.scratch.path / name)
        uploads.remove_if_empty(self._driver, [self.scratch.path, self._home.path, *self._new_folders])
        self._forget()

    def _withdraw(self) -> bool:
        """Delete what any rank has published, and return whether all of it is gone."""
        paths, manifest = dict.fromkeys(reversed(self._published)), self._manifest
        if manifest is not None and manifest.is_numbered:
            numbered = [name for name in manifest.names if name not in manifest.entries]
            paths |= dict.fromkeys(self.destination.path / name for name in numbered)
        return all(uploads.remove(self._driver, path) for path in paths)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        with writing_to(self.destination):
            try:
                yield
            except DeniedError as error:
                raise DestinationError(f"cannot be written: {error.strerror}", advice=CREDENTIALS_ADVICE) from None


def _not_atomic(reason: str) -> DestinationError:
    return DestinationError(f"cannot be replaced in one step on this store: {reason}", advice=_ELSEWHERE)
