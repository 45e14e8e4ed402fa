"""The `Store` of local disks and mounts."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from compat.checkpoint.stores.local_file import LocalReader, status_of
from compat.checkpoint.stores.store import Status


@dataclass(frozen=True)
class LocalStore:
    """The files that the operating system can open by their path."""

    is_remote = False

    def spell(self, path: PurePath) -> str:
        return str(path)

    def status(self, path: PurePath) -> Status:
        return status_of(os.stat(path))

    def is_link(self, path: PurePath) -> bool:
        return os.path.islink(path)

    def absolute(self, path: PurePath) -> PurePath:
        return Path(os.path.abspath(path))

    def resolved(self, path: PurePath) -> PurePath:
        return Path(os.path.realpath(path))

    def is_same(self, path: PurePath, other: PurePath) -> bool:
        """A second mount or another letter case spells one file in two ways. A hard link is a name of its own."""
        path, other = self.resolved(path), self.resolved(other)
        try:
            first, second = os.stat(path), os.stat(other)
        except OSError:
            return False
        if not os.path.samestat(first, second):
            # Network and FUSE mounts number one file differently under each of its spellings.
            is_respelled = first.st_dev != second.st_dev or str(path).casefold() == str(other).casefold()
            return is_respelled and _stamps(first) == _stamps(second)
        if first.st_nlink == 1 or os.path.isdir(path):
            return True
        return path.name.casefold() == other.name.casefold() and self.is_same(path.parent, other.parent)

    def names(self, folder: PurePath) -> list[str]:
        return os.listdir(folder)

    def glob(self, pattern: PurePath) -> Iterator[PurePath]:
        return map(Path, glob.iglob(str(pattern), recursive=True))

    def open(self, path: PurePath) -> LocalReader:
        return LocalReader(path)

    def forget(self) -> None:
        """It remembers nothing."""

    def expect_tensors(self, files: Sequence[PurePath]) -> None:
        """The system reads ahead by itself."""

    def changed_files(self, files: Sequence[PurePath]) -> list[PurePath]:
        return []


def _stamps(status: os.stat_result) -> tuple[int, ...]:
    """What a file has under all of its spellings, and no copy has: nothing can set the time of the last change."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


LOCAL = LocalStore()
