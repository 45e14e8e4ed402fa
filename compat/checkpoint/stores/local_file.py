"""An open file on a local disk or a mount."""

import os
import stat
import threading
from collections import deque

from compat.checkpoint.stores.store import Kind, Status

_RANGES_IN_FLIGHT = 16


def status_of(found: os.stat_result) -> Status:
    kind = Kind.FILE if stat.S_ISREG(found.st_mode) else Kind.FOLDER if stat.S_ISDIR(found.st_mode) else Kind.OTHER
    return Status(kind, found.st_size, found.st_mtime_ns)


class LocalFile:
    """It is a `Reader`, and a `StagedFile` if it was opened for writing."""

    def __init__(self, path: os.PathLike[str], mode: str = "rb") -> None:
        self._file = open(path, mode, buffering=0)  # noqa: SIM115  closed on exit
        self._descriptor = self._file.fileno()
        self._lock = threading.Lock()
        self._released: deque[tuple[int, int]] = deque()

    def __enter__(self) -> "LocalFile":
        return self

    def __exit__(self, *failure: object) -> None:
        self._file.close()

    def read_into(self, offset: int, out: memoryview) -> int:
        done = 0
        while done < out.nbytes and (count := self._read_some(offset + done, out[done:])):
            done += count
        return done

    def _read_some(self, offset: int, out: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._descriptor, [out], offset)
        with self._lock:  # Windows cannot read or write at an offset in one call
            self._file.seek(offset)
            return self._file.readinto(out)  # type: ignore[attr-defined]

    def status(self) -> Status:
        return status_of(os.fstat(self._descriptor))

    def resize(self, size: int) -> None:
        self._file.truncate(size)

    def write(self, offset: int, data: memoryview) -> None:
        done = 0
        while done < data.nbytes:
            done += self._write_some(offset + done, data[done:])

    def _write_some(self, offset: int, data: memoryview) -> int:
        if hasattr(os, "pwrite"):
            return os.pwrite(self._descriptor, data, offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.write(data)

    def release(self, offset: int, count: int) -> None:
        if not hasattr(os, "posix_fadvise"):
            return
        # The first advice sends the pages to the disk now, and not all at once in the final sync. The second frees
        # them once they are there: reusing a few pages costs the kernel a third of the time of filling its cache.
        with self._lock:
            self._released.append((offset, count))
            earlier = [self._released.popleft()] if len(self._released) > _RANGES_IN_FLIGHT else []
        for start, length in [(offset, count), *earlier]:
            os.posix_fadvise(self._descriptor, start, length, os.POSIX_FADV_DONTNEED)

    def sync(self) -> None:
        os.fsync(self._descriptor)
