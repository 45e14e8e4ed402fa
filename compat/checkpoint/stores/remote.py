"""The `Store` of a URL. It asks for each status and listing once, so one call sees one state of the store."""

import contextlib
import errno
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import PurePath, PurePosixPath

from compat.checkpoint.errors import CheckpointError
from compat.checkpoint.stores import patterns
from compat.checkpoint.stores.driver import CREDENTIALS_ADVICE, DeniedError, Driver
from compat.checkpoint.stores.read_cache import ReadCache
from compat.checkpoint.stores.store import Kind, Status


class RemoteStore:
    """The files behind one fsspec driver."""

    is_remote = True

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.named: set[PurePath] = set()  # by the user, for whom a denial is not the same as a missing file
        self.forget()

    def forget(self) -> None:
        self._statuses: dict[PurePath, Status | None] = {}
        self._listings: dict[PurePath, dict[str, Status | None]] = {}
        self._from_listing: set[PurePath] = set()  # a listing and a look-up may spell a version differently
        self._cache = ReadCache(self.driver.fetch, self.driver.is_concurrent)
        self.driver.failure = None

    def __eq__(self, other: object) -> bool:
        return self.driver.identity == other.driver.identity if isinstance(other, RemoteStore) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.driver.identity)

    def spell(self, path: PurePath) -> str:
        return self.driver.spell(path)

    def status(self, path: PurePath) -> Status:
        if path not in self._statuses:
            self._statuses[path] = self._find(path)
        if (status := self._statuses[path]) is None:
            raise FileNotFoundError(errno.ENOENT, "No such file or folder")
        return status

    def _find(self, path: PurePath) -> Status | None:
        listing = self._listings.get(path.parent)
        if listing is not None and (status := listing.get(path.name)) is not None:
            self._from_listing.add(path)
            return status
        if listing is not None and path.name not in listing and not self.driver.is_web:  # a page may hide names
            return None
        if self.driver.is_above_repositories(path) or (not path.name and not self.driver.is_web):
            return Status(Kind.FOLDER, 0, None)
        with self._refusing_denial(path):
            return self._look_up(path)

    def _look_up(self, path: PurePath) -> Status | None:
        try:
            return self.driver.status(path)
        except FileNotFoundError:
            return None

    @contextlib.contextmanager
    def _refusing_denial(self, path: PurePath) -> Iterator[None]:
        try:
            yield
        except DeniedError as error:
            if path in self.named:
                raise _denied(self.spell(path), error) from None
            raise

    def is_link(self, path: PurePath) -> bool:
        return False

    def absolute(self, path: PurePath) -> PurePath:
        return path

    def resolved(self, path: PurePath) -> PurePath:
        return PurePosixPath(posixpath.normpath(path))

    def is_same(self, path: PurePath, other: PurePath) -> bool:
        return self.resolved(path) == self.resolved(other)

    def names(self, folder: PurePath) -> list[str]:
        if self.driver.is_above_repositories(folder) or (
            self.driver.has_buckets and not folder.name and folder not in self.named
        ):
            return []  # the search for a file's siblings stays in its bucket, or in its repository
        if folder not in self._listings:
            with self._refusing_denial(folder):
                self._listings[folder] = self.driver.entries(folder)
        return list(self._listings[folder])

    def glob(self, pattern: PurePath) -> Iterator[PurePath]:
        return patterns.matches(self, pattern)

    def open(self, path: PurePath) -> contextlib.AbstractContextManager["_RemoteFile"]:
        return contextlib.nullcontext(_RemoteFile(self, self._cache, path))

    def expect_tensors(self, files: Sequence[PurePath]) -> None:
        self._cache.expect_tensors(files)

    def changed_files(self, files: Sequence[PurePath]) -> list[PurePath]:
        if self.driver.failure is not None:
            raise self.driver.failure.again()
        seen = [path for path in dict.fromkeys(files) if path in self._statuses]
        listings: dict[PurePath, dict[str, Status | None]] = {}

        def now(path: PurePath) -> Status | None:
            try:
                if path not in self._from_listing:
                    return self.driver.status(path)
                if path.parent not in listings:
                    listings[path.parent] = self.driver.entries(path.parent)
                return listings[path.parent].get(path.name)
            except FileNotFoundError:
                return None
            except DeniedError as error:
                raise _denied(self.spell(path), error) from None

        return [path for path in seen if now(path) != self._statuses[path]]


class _RemoteFile:
    """A remote file that is open for reading. Its status is the first that the store gave."""

    def __init__(self, store: RemoteStore, cache: ReadCache, path: PurePath) -> None:
        self._store, self._cache, self._path, self._status = store, cache, path, store.status(path)

    def read_into(self, offset: int, out: memoryview) -> int:
        try:
            return self._cache.read_into(self._path, self._status.size, offset, out.cast("B") if out.nbytes else out)
        except DeniedError as error:
            raise _denied(self._store.spell(self._path), error) from None

    def status(self) -> Status:
        return self._status


def _denied(file: str, error: DeniedError) -> CheckpointError:
    return CheckpointError(f"is out of reach: {error.strerror}", file=file, advice=CREDENTIALS_ADVICE)
