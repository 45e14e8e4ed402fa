"""The hidden folder that all runs with one local destination share, and the lock that lets one of them have it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from compat.checkpoint.errors import DestinationError

LOCK = "lock"


@contextlib.contextmanager
def entered(home: Path) -> Iterator[bool]:
    """Make the folder, and remove it afterwards if it is empty. Yields whether this run holds its lock.

    The system releases a killed run's lock. So to the holder, all that it finds in the folder is a dead run's.
    """
    descriptor, is_locked = _lock(home)
    try:
        yield is_locked
    finally:
        with contextlib.suppress(OSError):
            os.close(descriptor)  # before it is deleted, or NFS would keep it under another name
            (home / LOCK).unlink(missing_ok=True)
            home.rmdir()


def _lock(home: Path) -> tuple[int, bool]:
    while True:
        home.mkdir(exist_ok=True)
        if home.is_symlink():
            raise DestinationError(f"cannot be staged, because {home} is a link", advice="Remove that link.")
        try:
            descriptor = os.open(home / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:
            continue  # another run has just finished
        try:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise DestinationError("is being written by another run", advice="Wait for it to finish.") from None
        except (ImportError, OSError):
            return descriptor, False  # Windows and some network file systems have no locks
        if os.fstat(descriptor).st_nlink:
            return descriptor, True
        os.close(descriptor)
