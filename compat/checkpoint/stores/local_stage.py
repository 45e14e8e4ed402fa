"""The stage on a local disk or a mount.

A file, or a folder that does not exist yet, is built beside its destination and renamed into place whole. A folder that
exists stays where it is: the stage is inside it, and `commit.py` brings the files in.
"""

import contextlib
import ctypes
import os
import shutil
import sys
from pathlib import Path

from compat.checkpoint.errors import DestinationError, writing_to
from compat.checkpoint.plumbing.quantities import in_bytes
from compat.checkpoint.stores import commit, local_home, mounts
from compat.checkpoint.stores.local_file import LocalFile
from compat.checkpoint.stores.stage import HOME_INSIDE, Manifest, SeekableStage, home_beside, new_run_number
from compat.checkpoint.stores.store import Location

_AT_CURRENT_FOLDER, _NO_REPLACE, _EXCHANGE = -100, 1, 2
_DISPLACED = "displaced"  # a file that yields to a folder, or the reverse, between the two renames that this takes
_READ_BY_OTHERS = 0o044
_INSIDE, _BESIDE = "inside", "beside"


def _path(location: Location) -> Path:
    return Path(location.path)


class LocalStage(SeekableStage):
    """A hidden folder on the destination's disk. It is this writer's own, so that no result depends on a lock."""

    recovers = True

    def _place(self, target: Location, side: str, number: int) -> None:
        self.target, self._side = target, side
        self._home = target / HOME_INSIDE if side == _INSIDE else home_beside(target)
        self.scratch = self._home / str(number)
        self.folder = self.staged
        self.generation = number if side == _INSIDE else 0

    @property
    def token(self) -> str:
        return f"{self._side} {self.scratch.name}"

    def join(self, token: str) -> bool:
        side, number = token.split()
        for spelling in (self.destination.absolute, self.destination.resolved):  # only a link needs the second
            self._place(spelling(), side, int(number))
            if not self.folder.is_folder():
                mounts.look_again(_path(self.folder))
            if self.folder.is_folder():
                return True
        return False

    def see_commit(self) -> None:
        mounts.look_again(_path(self.target))
        mounts.look_again_inside(_path(self.target))

    def __enter__(self) -> "LocalStage":
        target = self.destination.resolved()  # a link is written through
        self._place(target, _INSIDE if self.claim.is_folder and target.is_folder() else _BESIDE, new_run_number())
        with writing_to(self.destination), contextlib.ExitStack() as stack:
            if not self._home.exists():
                self._require_free()  # before anything is written
            for folder in reversed([folder for folder in _path(target).parents if not folder.exists()]):
                folder.mkdir(exist_ok=True)
                stack.callback(_remove_if_empty, folder)
            if self._side == _INSIDE and target.name and home_beside(target).exists():
                self._clear_home_beside()
            if stack.enter_context(local_home.entered(_path(self._home))):
                self._clear_dead_runs(self._home)
            commit.notice_other_runs(self)
            self._require_free()
            stack.callback(self._leave)
            _path(self.scratch).mkdir(mode=0o700)  # the file that it replaces may be private
            _path(self.folder).mkdir()
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *failure: object) -> None:
        self._exit.close()

    def _require_free(self) -> None:
        is_empty_folder = self.claim.is_folder and self.target.is_folder() and not commit.standing_names(self)
        if self.target.exists() and not is_empty_folder:
            self.claim.require_free()

    def other_runs(self) -> list[Location]:
        names = commit.names_in(self._home)
        return [self._home / name for name in names if name not in (local_home.LOCK, self.scratch.name)]

    def _clear_home_beside(self) -> None:
        """A run that began before the folder was there has its home beside it. A live one comes inside to commit."""
        home = home_beside(self.target)
        with contextlib.suppress(DestinationError, PermissionError), local_home.entered(_path(home)) as is_locked:
            if is_locked:
                self._clear_dead_runs(home)

    def _clear_dead_runs(self, home: Location) -> None:
        for position, name in enumerate(commit.names_in(home)):
            if name == local_home.LOCK:
                continue
            # Some locks hold on one machine only. A run that lives after all then loses its folder whole.
            run = home / f"{self.scratch.name}-found-{position}"
            os.rename(_path(home / name), _path(run))
            commit.finish_or_undo(self, run)
            self._clear(run)

    def _clear(self, run: Location) -> None:
        displaced = _path(run / _DISPLACED)
        if os.path.lexists(displaced) and not self.target.exists():
            os.rename(displaced, _path(self.target))
        if run.is_folder() and not run.is_link():
            shutil.rmtree(_path(run))
        else:
            self.remove(run)

    def _leave(self) -> None:
        """A commit that could not be undone keeps its folder, which has the older files."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as steps:
            if not commit.is_committing(self.scratch):
                steps.callback(self._clear, self.scratch)  # what is left, if Ctrl-C comes while large files are deleted
                self._clear(self.scratch)

    def prepare(self, manifest: Manifest) -> None:
        if self.target.is_folder():
            commit.replaced_names(self, manifest)
        with contextlib.suppress(AttributeError, OSError):  # not every system or mount can tell
            usage = shutil.disk_usage(_path(self._home))
            if usage.total and manifest.size > usage.free:
                needed, free = in_bytes(manifest.size), in_bytes(usage.free)
                cause = f"needs {needed} of space, and the disk is too full: {free} are free"
                raise DestinationError(cause, advice="Free some space, or choose another disk.")
        renames_a_folder = self._side == _BESIDE and (self.claim.is_folder or self.target.is_folder())
        mounts.require_abilities(_path(self.scratch / "trial"), renames_a_folder)

    def open(self, name: str, *, create: bool = False) -> LocalFile:
        return LocalFile(_path(self.folder / name), create=create)

    def commit(self, manifest: Manifest) -> None:
        with writing_to(self.destination):
            _sync_folder(self.folder)
            if self._side == _INSIDE:
                self._commit_in_place(manifest)
            elif self.claim.is_folder and self.target.is_folder():  # it was made meanwhile
                with LocalStage(self.claim) as inside:
                    os.replace(_path(self.folder), _path(inside.folder))
                    inside.commit(manifest)
                self.notices += inside.notices
            else:
                self._commit_whole(manifest)
                _sync_folder(self.target.parent)

    def _commit_in_place(self, manifest: Manifest) -> None:
        old = commit.replaced_names(self, manifest)
        strictest = _strictest([self.target / name for name in old])
        if strictest is not None:
            for name in manifest.names:
                _copy_permissions(self.target / name if name in old else strictest, self.folder / name)
        commit.commit_in_place(self, manifest)

    def _commit_whole(self, manifest: Manifest) -> None:
        staged = self.folder if self.claim.is_folder else self.folder / manifest.names[0]
        if not self.target.exists() and _rename_with(_NO_REPLACE, staged, self.target):
            return
        self._require_free()
        if not self.target.exists():
            os.rename(_path(staged), _path(self.target))
        elif staged.is_file() and self.target.is_file():
            _copy_permissions(self.target, staged)
            os.replace(_path(staged), _path(self.target))
        else:
            old = [self.target]
            if self.target.is_folder():  # one with more than a checkpoint in it is refused here
                old = [self.target / name for name in commit.replaced_names(self, manifest)]
            if (strictest := _strictest(old)) is not None:
                for name in manifest.names:
                    _copy_permissions(strictest, self.folder / name)
            if not _rename_with(_EXCHANGE, staged, self.target):
                os.rename(_path(self.target), _path(self.scratch / _DISPLACED))
                os.rename(_path(staged), _path(self.target))

    def publish(self, name: str) -> None:
        os.replace(_path(self.folder / name), _path(self.target / name))
        _sync_folder(self.target)

    def is_published(self, name: str) -> bool:
        return not (self.folder / name).exists()

    def move(self, source: Location, target: Location) -> None:
        _path(target.parent).mkdir(exist_ok=True)
        os.rename(_path(source), _path(target))
        _sync_folder(source.parent)

    def put(self, file: Location, data: bytes) -> None:
        with LocalFile(_path(file), create=True) as handle:
            handle.write(0, memoryview(data))
            handle.sync()
        _sync_folder(file.parent)

    def remove(self, file: Location) -> None:
        _path(file).unlink(missing_ok=True)


def _strictest(files: list[Location]) -> Location | None:
    """The file that the fewest may read. A new file without a namesake gets its permissions."""
    present = [file for file in files if file.is_file()]
    return min(present, key=lambda file: (_path(file).stat().st_mode & _READ_BY_OTHERS).bit_count(), default=None)


def _copy_permissions(old: Location, new: Location) -> None:
    """Whoever could read the old file, and nobody else, can read the new one."""
    with contextlib.suppress(OSError):  # not every file system has permissions
        shutil.copymode(_path(old), _path(new))
        if hasattr(os, "chown"):
            status = _path(old).stat()
            os.chown(_path(new), status.st_uid if os.geteuid() == 0 else -1, status.st_gid)


def _rename_with(flag: int, source: Location, target: Location) -> bool:
    """Linux's renameat2. False where the system or the file system lacks it, or where it fails."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    here = _AT_CURRENT_FOLDER
    return rename is not None and rename(here, os.fsencode(source.path), here, os.fsencode(target.path), flag) == 0


def _sync_folder(folder: Location) -> None:
    with contextlib.suppress(OSError):  # not every file system can
        descriptor = os.open(folder.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
