"""Byte ranges of source files, and their checksums."""

import bisect
import io
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from zlib_ng.zlib_ng import crc32, crc32_combine

from compat.checkpoint.errors import CheckpointError, DamagedError, MissingError
from compat.checkpoint.stores.range_stream import RangeStream
from compat.checkpoint.stores.store import Kind, Location, Reader, Status

BLOCK_BYTES = 4 * 2**20  # the most that one read or one computation holds in memory

_MOST_PIECES = 256
_CHECKSUM_LOCK = threading.Lock()
_SHORT_READS_LOCK = threading.Lock()  # threads that all make short reads spend their time passing the GIL


def changed_meanwhile(path: Location) -> DamagedError:
    advice = "Wait until whatever writes it has finished, and run this again."
    return DamagedError("changed while it was being read", file=path, advice=advice)


class SourceFile:
    """A file that must not change while it is in use. It holds no descriptor: a checkpoint can have thousands."""

    def __init__(self, path: Location) -> None:
        self.path = path
        self._absolute = path.absolute()
        self.status = self._status_of(path)
        if self.status.kind is not Kind.FILE:
            raise MissingError("is not a regular file", file=path, advice="Name a checkpoint file or a folder.")
        self.size = self.status.size
        self.storages: list[Storage] = []  # all that have been found in it
        self.numbers: dict[tuple[int, int, str], Any] = {}  # the tiny ones that were read, by checksum, size and dtype

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        try:
            with self.path.store.open(self._absolute.path) as reader:
                yield reader
                self._require_status(reader.status())
        except OSError as error:
            raise self._unreadable(error) from None

    @contextmanager
    def stream(self) -> Iterator[io.BufferedReader]:
        """The whole file, for reading from its start on."""
        with self.reader() as reader:
            yield io.BufferedReader(RangeStream(reader, 0, self.size))

    def read_into(self, offset: int, out: memoryview) -> None:
        """It goes around `reader`, which takes longer than a short read does."""
        try:
            with self.path.store.open(self._absolute.path) as reader:
                count = reader.read_into(offset, out)
                self._require_status(reader.status())
        except OSError as error:
            raise self._unreadable(error) from None
        if count < out.nbytes:
            raise DamagedError("is truncated", file=self.path)

    def read(self, offset: int, count: int) -> bytes:
        out = bytearray(count)
        self.read_into(offset, memoryview(out))
        return bytes(out)

    def require_unchanged(self) -> None:
        self._require_status(self._status_of(self._absolute))

    def _require_status(self, status: Status) -> None:
        if status != self.status:
            raise changed_meanwhile(self.path)

    def _status_of(self, path: Location) -> Status:
        try:
            return path.status()
        except OSError as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: OSError) -> CheckpointError:
        if isinstance(error, FileNotFoundError):
            cause = "is a link to a file that does not exist" if self.path.is_link() else "does not exist"
            return MissingError(cause, file=self.path, advice="Restore the file, or correct the path.")
        advice = "Check the file's permissions and its disk."
        return CheckpointError(f"cannot be read: {error.strerror}", file=self.path, advice=advice)


class Storage:
    """One storage of a checkpoint file. Reads add to its checksum, so that checking costs no second pass."""

    __slots__ = ("_header", "_locate", "_offset", "_pieces", "checked", "crc", "file", "nbytes")

    def __init__(
        self,
        file: SourceFile,
        offset: int,
        nbytes: int,
        crc: int | None = None,
        locate: Callable[[SourceFile, int], int] | None = None,
    ) -> None:
        """With `locate`, `offset` is that of a header, and `locate` finds the data behind it when first needed."""
        self.file, self.nbytes, self.crc = file, nbytes, crc
        self._header, self._offset, self._locate = offset, offset, locate
        self._pieces: list[tuple[int, int, int]] | None = None  # start, stop and checksum of what has been read
        self.checked = crc is None or nbytes == 0
        file.storages.append(self)

    @property
    def offset(self) -> int:
        if (locate := self._locate) is not None:  # two threads may both find it
            self._offset, self._locate = locate(self.file, self._header), None
        return self._offset

    def place(self, offset: int) -> None:
        """torch's older container tells where a storage lies only after all tensors."""
        self._offset = offset

    def read_into(self, start: int, out: memoryview) -> None:
        self.file.read_into(self.offset + start, out)
        if not self.checked and out.nbytes == self.nbytes:
            self._compare(crc32(out))
        elif not self.checked and out.nbytes:
            self._record(start, start + out.nbytes, crc32(out))

    def read_windows(self, starts: Sequence[int], out: memoryview) -> None:
        """Fill `out` with windows of one size. They add nothing to the checksum, unless there is only one."""
        if len(starts) == 1:
            return self.read_into(starts[0], out)
        size, offset = out.nbytes // len(starts), self.offset
        with _SHORT_READS_LOCK, self.file.reader() as reader:
            for at, start in zip(range(0, out.nbytes, size), starts, strict=True):
                if reader.read_into(offset + start, out[at : at + size]) < size:
                    self.file.read_into(offset + start, out[at : at + size])

    def check(self, advance: Callable[[int], Any] = lambda count: None, buffer: memoryview | None = None) -> None:
        """Read whatever has not been read yet, and compare the checksum. Many calls can share one `buffer`."""
        buffer = memoryview(bytearray(min(self.nbytes, BLOCK_BYTES))) if buffer is None else buffer
        while not self.checked:
            with _CHECKSUM_LOCK:
                pieces = [*(self._pieces or ()), (self.nbytes, 0, 0)]
            start, stop = (pieces[0][1], pieces[1][0]) if pieces[0][0] == 0 else (0, pieces[0][0])
            if start == self.nbytes:
                return self._compare(pieces[0][2])
            count = min(stop - start, len(buffer))
            self.read_into(start, buffer[:count])
            advance(count)

    def _record(self, start: int, stop: int, crc: int) -> None:
        with _CHECKSUM_LOCK:
            pieces = self._pieces = self._pieces or []
            first = last = bisect.bisect_left(pieces, (start,))
            if (first and pieces[first - 1][1] > start) or (last < len(pieces) and pieces[last][0] < stop):
                return  # read before, at least in part
            if first and pieces[first - 1][1] == start:
                first -= 1
                start, crc = pieces[first][0], crc32_combine(pieces[first][2], crc, stop - start)
            if last < len(pieces) and pieces[last][0] == stop:
                stop, crc = pieces[last][1], crc32_combine(crc, pieces[last][2], pieces[last][1] - stop)
                last += 1
            if start == 0 or last > first or len(pieces) < _MOST_PIECES:
                pieces[first:last] = [(start, stop, crc)]
        if stop - start == self.nbytes:
            self._compare(crc)

    def _compare(self, crc: int) -> None:
        if crc != self.crc:
            raise DamagedError("is corrupt: the bytes of a tensor do not match their checksum", file=self.file.path)
        self.checked, self._pieces = True, None
