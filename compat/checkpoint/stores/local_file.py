"""An open file on a local disk or a mount."""

import os
import stat

from compat.checkpoint.stores.store import Kind, Status


def status_of(found: os.stat_result) -> Status:
    kind = Kind.FILE if stat.S_ISREG(found.st_mode) else Kind.FOLDER if stat.S_ISDIR(found.st_mode) else Kind.OTHER
    return Status(kind, found.st_size, found.st_mtime_ns)


class LocalFile:
    """It is a `Reader`, and a `StagedFile` if it was opened for writing."""

    def __init__(self, path: os.PathLike[str], mode: str = "rb") -> None:
        self._file = open(path, mode, buffering=0)  # noqa: SIM115  closed on exit
        self._descriptor = self._file.fileno()

    def __enter__(self) -> "LocalFile":
        return self

    def __exit__(self, *failure: object) -> None:
        self._file.close()

    def read_into(self, offset: int, out: memoryview) -> int:
        done = 0
        while done < out.nbytes and (count := os.preadv(self._descriptor, [out[done:]], offset + done)):
            done += count
        return done

    def status(self) -> Status:
        return status_of(os.fstat(self._descriptor))

    def write(self, offset: int, data: memoryview) -> None:
        done = 0
        while done < data.nbytes:
            done += os.pwrite(self._descriptor, data[done:], offset + done)

    def release(self, offset: int, count: int) -> None:
        if hasattr(os, "posix_fadvise"):
            # This sends the pages to the disk now, and not all at once in the final sync.
            os.posix_fadvise(self._descriptor, offset, count, os.POSIX_FADV_DONTNEED)

    def sync(self) -> None:
        os.fsync(self._descriptor)
