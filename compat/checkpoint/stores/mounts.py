"""Network and bucket mounts look like a disk, but remember what they saw, and may lack what a disk has."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from compat.checkpoint.errors import DestinationError
from compat.checkpoint.stores.local_file import LocalFile

_NOT_OFFERED = {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EINVAL, errno.ESPIPE, errno.EXDEV}
_TOO_LARGE_TO_RENAME = errno.EMFILE  # what gcsfuse says of a folder in a flat bucket


def look_again(path: Path) -> None:
    """Make this machine see a path that another has just made or replaced.

    NFS and FUSE answer a look-up from their caches, but ask the server before they make a name. That name is taken.
    """
    if path.parent != path and not path.parent.is_dir():
        look_again(path.parent)
    with contextlib.suppress(OSError):
        if path.name in os.listdir(path.parent):
            path.mkdir()


def look_again_inside(folder: Path) -> None:
    """A folder that took another's place has files of the same names, whose old sizes and times are remembered too."""
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            with contextlib.suppress(OSError):
                (folder / name).mkdir()


def require_abilities(scratch: Path, renames_a_folder: bool) -> None:
    """Try on two bytes what an output needs, so that a mount which lacks it is refused before the work."""
    scratch.mkdir()
    with _needing("write a file out of order and read it back"), LocalFile(scratch / "a", create=True) as file:
        file.resize(2)
        file.write(1, memoryview(b"1"))
        file.write(0, memoryview(b"0"))
        file.read_into(0, memoryview(bytearray(2)))
    with _needing("rename a file"):
        os.replace(scratch / "a", scratch / "b")
    if renames_a_folder:
        with _needing("rename a folder", "Or write one file, such as a .pt."):
            os.replace(scratch, scratch.with_name(f"{scratch.name}-renamed"))


@contextlib.contextmanager
def _needing(ability: str, more_advice: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NOT_OFFERED and error.errno != _TOO_LARGE_TO_RENAME:
            raise
        advice = f"If it is a bucket, give its URL, such as s3://bucket/name. Otherwise use another disk. {more_advice}"
        cause = f"is on a file system that cannot {ability} ({error.strerror})"
        raise DestinationError(cause, advice=advice.strip()) from None
