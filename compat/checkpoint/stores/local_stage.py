"""Output is staged beside its destination and renamed into place, so a failure leaves the destination as it was.

.NAME.partial/lock          held by one run at a time, where the file system has locks
.NAME.partial/TOKEN/new/    one run's output
.NAME.partial/TOKEN/old     the previous output, between the two renames that replace a folder
"""

import contextlib
import ctypes
import hashlib
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from compat.checkpoint.errors import DestinationError, listing, writing_to
from compat.checkpoint.stores import mounts
from compat.checkpoint.stores.local_file import LocalFile
from compat.checkpoint.stores.store import Location, Manifest
from compat.checkpoint.units import in_bytes

_AT_CURRENT_FOLDER, _NO_REPLACE, _EXCHANGE = -100, 1, 2
_LOCK = "lock"


class LocalStage:
    """A hidden folder beside the destination. It is the run's own, so that no result depends on a lock."""

    generation = 0

    def __init__(self, destination: Location, require_free: Callable[[], None]) -> None:
        """It looks at nothing yet: a mount would remember that a name is missing, which another rank then makes."""
        self.destination, self._require_free = destination, require_free
        self.notices: list[str] = []
        self._exit = contextlib.ExitStack()

    def _place(self, target: Path, token: str) -> None:
        name = target.name
        name = name if len(os.fsencode(name)) < 200 else hashlib.sha256(os.fsencode(name)).hexdigest()
        self._target, self.token = target, token
        self._home = target.with_name(f".{name}.partial") if target.name else target
        self._own = self._home / token
        self._new = self._own / "new"
        self.folder = self.scratch = Location(self.destination.store, self._new)

    def share(self) -> None:
        """Entering has made the folder that other ranks look for."""

    def is_shared(self) -> bool:
        return self._new.is_dir()

    def join(self, token: str) -> None:
        for spelling in (self.destination.absolute, self.destination.resolved):  # only a link needs the second
            self._place(Path(spelling().path), token)
            if not self._new.is_dir():
                mounts.look_again(self._new)
            if self._new.is_dir():
                return

    def see_commit(self) -> None:
        mounts.look_again(self._target)
        mounts.look_again_inside(self._target)

    def __enter__(self) -> "LocalStage":
        self._place(Path(self.destination.resolved().path), secrets.token_hex(6))  # a link is written through
        self._require_free()
        with writing_to(self.destination), contextlib.ExitStack() as stack:
            for folder in reversed([folder for folder in self._target.parents if not folder.exists()]):
                folder.mkdir(exist_ok=True)
                stack.callback(_remove_if_empty, folder)
            descriptor, is_locked = self._lock()
            stack.callback(self._leave, descriptor)
            self._handle_leftovers(is_locked)
            self._require_free()
            self._new.mkdir(parents=True)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *failure: object) -> None:
        self._exit.close()

    def _lock(self) -> tuple[int, bool]:
        """The descriptor of the lock file, and whether it could be locked. The system releases a killed run's lock."""
        while True:
            self._home.mkdir(exist_ok=True)
            if self._home.is_symlink():
                raise DestinationError(f"cannot be staged, because {self._home} is a link", advice="Remove that link.")
            try:
                descriptor = os.open(self._home / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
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

    def _handle_leftovers(self, is_locked: bool) -> None:
        leftovers = [path for path in sorted(self._home.iterdir()) if path.name != _LOCK]
        if leftovers and not is_locked:
            self.notices.append(
                f"Another run is writing here too, or was killed and left {listing(leftovers, None)}. This file system "
                "has no locks to tell which, so that stays. Delete it once no run is left."
            )
        elif leftovers:
            for run in (self._home, *leftovers):  # release 0.5.0 staged in the home itself
                self._restore_previous(run)
            self._own.mkdir()
            for path in filter(os.path.lexists, leftovers):
                # Some locks hold on one machine only. A run that lives after all then loses its folder whole.
                os.rename(path, self._own / f"left-{path.name}")
            shutil.rmtree(self._own)

    def _restore_previous(self, run: Path) -> None:
        """Undo the first of the two renames of `_replace`, if a run stopped between them."""
        if os.path.lexists(run / "old") and not os.path.lexists(self._target):
            os.rename(run / "old", self._target)

    def _clear(self) -> None:
        self._restore_previous(self._own)
        if self._own.exists():
            shutil.rmtree(self._own)

    def _leave(self, lock: int) -> None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as steps:
            steps.callback(self._home.rmdir)
            steps.callback((self._home / _LOCK).unlink)
            steps.callback(os.close, lock)  # before it is deleted, or NFS would keep it under another name
            steps.callback(self._clear)  # what is left, if Ctrl-C comes while large files are deleted
            self._clear()

    def prepare(self, manifest: Manifest) -> None:
        with contextlib.suppress(AttributeError, OSError):  # not every system or mount can tell
            usage = shutil.disk_usage(self._home)
            if usage.total and manifest.size > usage.free:
                needed, free = in_bytes(manifest.size), in_bytes(usage.free)
                cause = f"needs {needed} of space, and the disk is too full: {free} are free"
                raise DestinationError(cause, advice="Free some space, or choose another disk.")
        mounts.require_abilities(self._own / "trial", manifest.is_folder or self._target.is_dir())

    def open(self, name: str, *, create: bool = False) -> LocalFile:
        return LocalFile(self._new / name, "x+b" if create else "r+b")

    def _carry(self, names: Sequence[str]) -> None:
        for name in names:
            source = self._target / name
            if source.is_dir() and not source.is_symlink():
                shutil.copytree(source, self._new / name, symlinks=True, copy_function=_link_or_copy)
            else:
                _link_or_copy(source, self._new / name)

    def commit(self, manifest: Manifest) -> None:
        staged = self._new if manifest.is_folder else self._new / manifest.names[0]
        with writing_to(self.destination):
            self._carry(manifest.carried())
            _sync_folder(self._new)
            self._require_free()
            if os.path.lexists(self._target):
                self._replace(staged)
            elif not _rename_with(_NO_REPLACE, staged, self._target):
                self._require_free()
                os.rename(staged, self._target)
            _sync_folder(self._target.parent)

    def _replace(self, staged: Path) -> None:
        if staged.is_file() and self._target.is_file():
            os.replace(staged, self._target)
        elif not _rename_with(_EXCHANGE, staged, self._target):
            os.rename(self._target, self._own / "old")
            os.rename(staged, self._target)


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except (NotImplementedError, OSError):  # not every file system has hard links
        shutil.copy2(source, target, follow_symlinks=False)


def _rename_with(flag: int, source: Path, target: Path) -> bool:
    """Linux's renameat2. False where the system or the file system lacks it, or where it fails."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    here = _AT_CURRENT_FOLDER
    return rename is not None and rename(here, os.fsencode(source), here, os.fsencode(target), flag) == 0


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
