"""The ways to make a remote file appear all at once, and to find out which of them a store offers."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any, ClassVar

import fsspec

from compat.checkpoint.errors import CheckpointError, DestinationError
from compat.checkpoint.stores.driver import DeniedError, Driver
from compat.checkpoint.stores.store import Pieces, UnreachableError

_LEAST_PART = 16 * 2**20
_PART_STEP = 2**20  # GCS takes only multiples of 256 KiB
_OLD = b"old"
_MOST_PARTS = 9000  # S3 takes 10,000


class Upload:
    """A file on its way to `target`, where it is seen once it is published. `spare` is a name that no reader looks at.

    This one needs nothing of a store. The file lacks its last byte until then, but it takes an older one's place.
    """

    keeps_older_file: ClassVar[bool] = False

    def __init__(self, driver: Driver, target: PurePath, spare: PurePath) -> None:
        self._driver, self.target, self._spare = driver, target, spare
        self._file: Any = None
        self._last = b""

    def send(self, size: int, pieces: Pieces) -> None:
        self._open(self.target, size)
        self._write(self._all_but_the_end(size, pieces))

    def publish(self) -> None:
        self._write([self._last])
        self._close()

    def discard(self) -> None:
        """Leave nothing of a file that was not published."""
        if self._file is not None:
            self._abort()
            remove(self._driver, self.target)

    def _open(self, path: PurePath, size: int, **options: Any) -> None:
        make_folder(self._driver, path.parent)
        part = max(_LEAST_PART, math.ceil(size / _MOST_PARTS / _PART_STEP) * _PART_STEP)
        with self._driver.asking(self.target):
            self._file = self._driver.fs.open(self._driver.own(path), "wb", block_size=part, **options)

    def _write(self, pieces: Pieces) -> None:
        for piece in filter(len, pieces):  # outside `asking`, because making a piece reads the source
            with self._driver.asking(self.target):
                self._file.write(bytes(piece))

    def _all_but_the_end(self, size: int, pieces: Pieces) -> Iterator[bytes | memoryview]:
        for piece in filter(len, pieces):
            size -= len(piece)
            self._last = b"" if size else bytes(piece[-1:])
            yield piece if size else piece[:-1]

    def _close(self) -> None:
        with self._driver.asking(self.target):
            self._file.close()

    def _abort(self) -> None:
        """fsspec would finish a buffered file when it is closed or collected, however little it holds."""
        file, self._file = self._file, None
        if isinstance(file, fsspec.spec.AbstractBufferedFile):
            file.forced = True
        for step in ("discard", "close") if file is not None else ():
            with contextlib.suppress(Exception):
                getattr(file, step)()


class ShownOnClose(Upload):
    """The store shows a file only when it is closed."""

    keeps_older_file = True

    def discard(self) -> None:
        self._abort()


class Deferred(ShownOnClose):
    """The store shows a file only when it is committed, as S3 does with a multipart upload."""

    def send(self, size: int, pieces: Pieces) -> None:
        fs = self._driver.fs
        make_folder(self._driver, self.target.parent)
        # Some drivers defer only within a transaction. That belongs to all users of the driver, so we leave it at once.
        was_in_transaction, fs._intrans = fs._intrans, True
        try:
            self._open(self.target, size, autocommit=False)
        finally:
            fs._intrans = was_in_transaction
            with contextlib.suppress(ValueError):
                fs.transaction.files.remove(self._file)
        self._write(pieces)
        self._close()

    def publish(self) -> None:
        with self._driver.asking(self.target):
            self._file.commit()
            self._driver.fs.invalidate_cache(self._driver.own(self.target))


class Renamed(Upload):
    """The store can rename a file over another."""

    keeps_older_file = True

    def send(self, size: int, pieces: Pieces) -> None:
        self._open(self._spare, size)
        self._write(pieces)
        self._close()
        require_size(self._driver, self._spare, size)

    def publish(self) -> None:
        make_folder(self._driver, self.target.parent)
        with self._driver.asking(self.target):
            self._driver.fs.mv(self._driver.own(self._spare), self._driver.own(self.target))

    def discard(self) -> None:
        self._abort()
        remove(self._driver, self._spare)


WAYS = {way.__name__: way for way in (Renamed, Deferred, ShownOnClose, Upload)}


def best_way(driver: Driver, scratch: PurePath) -> type[Upload]:
    """Try the ways on a small file: fsspec lets a driver accept a request, such as to defer, and then ignore it."""
    if driver.has_protocol("s3"):
        return Deferred
    renames = type(driver.fs).mv is not fsspec.AbstractFileSystem.mv  # which copies, and can stop halfway
    ways = [Renamed] if renames and not driver.has_buckets else []
    trial = scratch / "trial"
    try:
        put(driver, trial, _OLD)
        return next((way for way in (*ways, Deferred, ShownOnClose) if _replaces(way, driver, trial)), Upload)
    finally:
        remove(driver, trial)


def _replaces(way: type[Upload], driver: Driver, trial: PurePath) -> bool:
    """Whether the trial file stays as it is through an upload that is given up, and yields to one that is published."""
    size = _LEAST_PART + 2 if way is ShownOnClose else 1  # less would only fill the driver's buffer
    given_up, published = (way(driver, trial, trial.with_name("spare")) for _ in range(2))
    try:
        given_up.send(size, [bytes(size)])
        sizes = [driver.status(trial).size]
        given_up.discard()
        sizes.append(driver.status(trial).size)
        published.send(1, [b"1"])
        published.publish()
        if [*sizes, driver.status(trial).size] == [len(_OLD), len(_OLD), 1]:
            return True
    except (OSError, UnreachableError):
        driver.failure = None
        given_up.discard()
        published.discard()
    put(driver, trial, _OLD)
    return False


def put(driver: Driver, path: PurePath, data: bytes) -> None:
    make_folder(driver, path.parent)
    with driver.asking(path), driver.fs.open(driver.own(path), "wb") as file:
        file.write(data)


def require_size(driver: Driver, path: PurePath, size: int) -> None:
    if (stored := driver.status(path).size) != size:
        cause = f"does not read back as it was written: the store has {stored:,} of the {size:,} bytes of {path.name}"
        raise DestinationError(cause, advice="Check the store, and run this again.")


def make_folder(driver: Driver, folder: PurePath) -> None:
    if folder.name and not driver.has_buckets:
        try:
            with driver.asking(folder):
                driver.fs.makedirs(driver.own(folder), exist_ok=True)
        except DeniedError:
            raise
        except OSError:
            return  # it may need no folders


def remove(driver: Driver, path: PurePath) -> bool:
    """Whether the file is gone."""
    try:
        with driver.asking(path):
            try:
                driver.fs.rm_file(driver.own(path))
            except NotImplementedError:
                driver.fs.rm(driver.own(path))
    except (CheckpointError, OSError) as error:
        return isinstance(error, FileNotFoundError)
    return True


def remove_if_empty(driver: Driver, folders: Iterable[PurePath]) -> None:
    for folder in () if driver.has_buckets else folders:
        with contextlib.suppress(CheckpointError, OSError):
            if not driver.entries(folder):
                with driver.asking(folder):
                    driver.fs.rmdir(driver.own(folder))
