"""An open file on a local disk or a mount."""

import ctypes
import os
import stat
import sys
import threading
from collections import deque
from typing import TypeVar

from compat.checkpoint.stores.store import Kind, Status

Opened = TypeVar("Opened", bound="LocalReader")

_RANGES_IN_FLIGHT = 16
_KINDS = {stat.S_IFREG: Kind.FILE, stat.S_IFDIR: Kind.FOLDER}
_BINARY = getattr(os, "O_BINARY", 0)
_SEEKING = threading.Lock()  # Windows cannot read or write at an offset in one call


def status_of(status: os.stat_result) -> Status:
    return Status(_KINDS.get(stat.S_IFMT(status.st_mode), Kind.OTHER), status.st_size, status.st_mtime_ns)


class LocalReader:
    """A local file that is open for reading. Each small piece opens its file anew, so this is a bare descriptor."""

    def __init__(self, path: os.PathLike[str], flags: int = os.O_RDONLY) -> None:
        self._descriptor = os.open(path, flags | _BINARY, 0o666)

    def __enter__(self: Opened) -> Opened:
        return self

    def __exit__(self, *failure: object) -> None:
        os.close(self._descriptor)

    def read_into(self, offset: int, out: memoryview) -> int:
        done = self._read_some(offset, out)
        while done < out.nbytes and (count := self._read_some(offset + done, out[done:])):
            done += count
        return done

    def _read_some(self, offset: int, out: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._descriptor, [out], offset)
        with _SEEKING, open(self._descriptor, "rb", buffering=0, closefd=False) as file:
            file.seek(offset)
            return file.readinto(out)

    def status(self) -> Status:
        return status_of(os.fstat(self._descriptor))


class LocalFile(LocalReader):
    """A local file of an output, open for writing and reading back. With `create`, it must not exist yet."""

    def __init__(self, path: os.PathLike[str], *, create: bool) -> None:
        super().__init__(path, os.O_RDWR | (os.O_CREAT | os.O_EXCL if create else 0))
        self._lock = threading.Lock()
        self._released: deque[tuple[int, int]] = deque()

    def resize(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)
        if sys.platform == "linux":
            # Blocks that are reserved at once cost the kernel less. Where the file system cannot reserve them, this
            # call does nothing, while `os.posix_fallocate` would write to each of them.
            ctypes.CDLL(None).fallocate(self._descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))

    def write(self, offset: int, data: memoryview) -> None:
        done = 0
        while done < data.nbytes:
            done += self._write_some(offset + done, data[done:])

    def _write_some(self, offset: int, data: memoryview) -> int:
        if hasattr(os, "pwrite"):
            return os.pwrite(self._descriptor, data, offset)
        with _SEEKING:
            os.lseek(self._descriptor, offset, os.SEEK_SET)
            return os.write(self._descriptor, data)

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
