"""The stage at a URL.

A file is uploaded into the run's scratch folder and checked there. The commit then lets the store rename it, or copy it
where it cannot rename. Only files with the run's number in their names go straight to the destination.

A store has no locks. So a marker says that a run may be live, and that files with its number have to stay.
"""

import contextlib
import errno
import itertools
from collections.abc import Iterator, Sequence

from compat.checkpoint.errors import CheckpointError, DestinationError, writing_to
from compat.checkpoint.stores import commit, uploads
from compat.checkpoint.stores.driver import CREDENTIALS_ADVICE, DeniedError, Driver
from compat.checkpoint.stores.stage import OLD, Claim, Manifest, Pieces, SequentialStage, home_beside, new_run_number
from compat.checkpoint.stores.store import Kind, Location, UnreachableError

_MARKER = "running"
_MARKER_TEXT = b"A run is writing here, or was killed.\n"
_COPIES = 3


class RemoteStage(SequentialStage):
    """A hidden prefix in the destination's store, to which whole files are uploaded before the commit."""

    def __init__(self, claim: Claim, driver: Driver) -> None:
        super().__init__(claim)
        self.target = self.folder = claim.destination
        self._driver, self._forget = driver, claim.destination.store.forget
        self._sent: dict[str, uploads.Digests] = {}
        self._numbered: Sequence[str] = ()  # the files that all ranks send straight to the destination
        self._may_be_committed = False
        self._is_committed = False
        self._keeps_its_files = False  # they are the only sound copy

    @property
    def token(self) -> str:
        return str(self.generation)

    def _place(self, number: int) -> None:
        self.generation, self._home = number, home_beside(self.target)
        self.scratch = self._home / str(number)

    def join(self, token: str) -> bool:
        self._place(int(token))
        return _MARKER in commit.names_in(self.scratch)

    def see_commit(self) -> None:
        self._forget()

    def __enter__(self) -> "RemoteStage":
        with contextlib.ExitStack() as stack, self._reporting():
            self._require_writable()
            self._place(new_run_number())
            commit.notice_other_runs(self)
            self._require_free()
            self._new_folders = self._missing_folders()
            stack.callback(self.__exit__)
            sent = uploads.send(self._driver, (self.scratch / "trial").path, len(_MARKER_TEXT), [_MARKER_TEXT])
            self._try_a_move(self.scratch / "trial", self.scratch / _MARKER)
            if not uploads.is_stored(self._driver, (self.scratch / _MARKER).path, sent):
                raise uploads.damaged("a trial file")  # before an older output is at stake
            stack.pop_all()
        return self

    def _try_a_move(self, source: Location, target: Location) -> None:
        try:
            self.move(source, target)
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
            cause = "is on a store that can neither rename nor copy a file, so no output can appear there in one step"
            raise DestinationError(cause, advice="Write to a disk, and upload that.") from None

    def _require_writable(self) -> None:
        if self._driver.is_web or self._driver.is_chain:
            advice = "Give a local path, or the URL of a store that takes uploads, such as s3://bucket/name."
            raise DestinationError("is a web address or a chain of URLs, and these are only read", advice=advice)
        if self._driver.query:
            advice = "Leave it out, and give the driver its options through fsspec's configuration or storage_options."
            raise DestinationError("has a query, which would go into the names of the files", advice=advice)
        if len(self.target.path.parts) <= (2 if self._driver.has_buckets else 1):
            raise DestinationError("is the top of its store", advice="Add a name for the output to the URL.")

    def _require_free(self) -> None:
        self._forget()
        try:
            is_folder = self.target.status().kind is Kind.FOLDER
        except FileNotFoundError:
            return
        if is_folder and not commit.standing_names(self):
            return
        self.claim.require_free()
        if is_folder != self.claim.is_folder:
            cause = "cannot be replaced in one step on this store: a file and a folder cannot take each other's place"
            raise DestinationError(cause, advice="Choose a URL that is free, or delete what is at this one first.")

    def _missing_folders(self) -> list[Location]:
        paths = [self.target.path, *self.target.path.parents]
        places = [Location(self.target.store, path) for path in paths if len(path.parts) > 1 + self._driver.has_buckets]
        return list(itertools.takewhile(lambda place: not place.exists(), places))

    def other_runs(self) -> list[Location]:
        runs = [self._home / name for name in commit.names_in(self._home) if name != self.scratch.name]
        return [run for run in runs if _MARKER in commit.names_in(run)]

    def prepare(self, manifest: Manifest) -> None:
        self._numbered = manifest.names[:-1] if manifest.is_numbered else ()
        if self.claim.is_folder:
            with self._reporting():
                commit.replaced_names(self, manifest)

    def _is_numbered(self, name: str) -> bool:
        return str(self.generation) in name

    def upload(self, name: str, size: int, pieces: Pieces) -> None:
        file = self.target / name if self._is_numbered(name) else self.staged / name
        with self._reporting():
            self._sent[name] = uploads.send(self._driver, file.path, size, pieces)
            if not uploads.is_stored(self._driver, file.path, self._sent[name]):
                raise uploads.damaged(name)
        self._forget()

    def hand_over(self, name: str, size: int, pieces: Pieces) -> None:
        with self._reporting():
            uploads.send(self._driver, (self.staged / name).path, size, pieces)  # its reader compares checksums

    def commit(self, manifest: Manifest) -> None:
        with self._reporting():
            self._require_free()
            try:
                if self.claim.is_folder:
                    commit.commit_in_place(self, manifest)
                else:
                    self.publish(manifest.names[0])
            except UnreachableError as error:
                if manifest.is_numbered or not self.claim.is_folder:
                    error.advice = f"The store has the old output or the whole new one. {error.advice}"
                raise
        self._is_committed = True

    def _published(self, name: str) -> Location:
        return self.target / name if self.claim.is_folder else self.target

    def publish(self, name: str) -> None:
        if self._is_numbered(name):
            return
        staged, published = (self.staged / name).path, self._published(name).path
        self._may_be_committed = True
        if uploads.can_rename(self._driver):
            return uploads.rename(self._driver, staged, published)
        for _ in range(_COPIES):  # a copy may be damaged, or another run's file may have taken its place at once
            is_alone = not self.other_runs()
            uploads.copy(self._driver, staged, published)
            if uploads.is_stored(self._driver, published, self._sent[name]):
                return
        if not is_alone:
            raise DestinationError("is being written by another run", advice="Wait for it to finish.")
        self.remove(self._published(name))
        if self.claim.is_folder and not self._numbered:
            raise uploads.damaged(name)  # the older files were set aside, and come back
        self._keeps_its_files = True
        raise DestinationError(
            f"was replaced by a copy of {name} that the store damaged, so that is deleted, and any older output is "
            f"lost",
            advice=f"The new file is whole at {self.staged / name}. Copy it to {self._published(name)}, check it with "
            f"`verify`, and delete {self.scratch}.",
        )

    def is_published(self, name: str) -> bool:
        if self._keeps_its_files:
            return True
        self.remove(self.staged / name)  # so that no late request can still publish it
        self._may_be_committed = uploads.is_stored(self._driver, self._published(name).path, self._sent[name])
        return self._may_be_committed

    def move(self, source: Location, target: Location) -> None:
        if uploads.can_rename(self._driver):
            return uploads.rename(self._driver, source.path, target.path)
        uploads.copy(self._driver, source.path, target.path)
        self.remove(source)

    def put(self, file: Location, data: bytes) -> None:
        uploads.send(self._driver, file.path, len(data), [data])

    def remove(self, file: Location) -> None:
        self._driver.failure = None  # a failure is final for reading, and each removal is worth a try
        uploads.remove(self._driver, file.path)

    def __exit__(self, *failure: object) -> None:
        with contextlib.suppress(CheckpointError, OSError):
            self._clear()
        self._forget()

    def _clear(self) -> None:
        if self._keeps_its_files or commit.is_committing(self.scratch):
            return  # it could not be undone, and what is needed is here
        is_in_doubt = bool(self._numbered) and self._may_be_committed and not self._is_committed
        if not self._may_be_committed:
            for name in self._numbered:
                self.remove(self.target / name)
        inner = [self.staged, self.scratch / OLD]
        for folder in (*inner, self.scratch):
            for name in commit.names_in(folder):
                if name != _MARKER and folder / name not in inner:
                    self.remove(folder / name)
        if not is_in_doubt:  # or the numbered files may be in use, and stay with their marker
            self.remove(self.scratch / _MARKER)
        for folder in (*inner, self.scratch, self._home, *(() if self._is_committed else self._new_folders)):
            uploads.remove_empty_folder(self._driver, folder.path)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        with writing_to(self.destination):
            try:
                yield
            except DeniedError as error:
                raise DestinationError(f"cannot be written: {error.strerror}", advice=CREDENTIALS_ADVICE) from None
