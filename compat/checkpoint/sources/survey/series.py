"""What the listed files hold. One file of each series is opened, and stands for the others."""

import enum
from dataclasses import dataclass, field, replace

from compat.checkpoint.containers.torch_file import NotACheckpointError
from compat.checkpoint.errors import CheckpointError, InternalError, owning_up
from compat.checkpoint.options import Reading
from compat.checkpoint.policy import assumptions
from compat.checkpoint.sources import evidence
from compat.checkpoint.sources.saved import keys
from compat.checkpoint.sources.saved.envelope import Envelope, explain_absence
from compat.checkpoint.sources.saved.opened_files import OpenedFiles
from compat.checkpoint.sources.survey.file_sets import FileSet, split_into_sets
from compat.checkpoint.sources.survey.filenames import Name
from compat.checkpoint.sources.survey.listing import Listing
from compat.checkpoint.stores import Location
from compat.checkpoint.stores.store import UnreachableError
from compat.checkpoint.trainers.other_systems import OtherSystemError

_TRIES = 3


class Holds(enum.Flag):
    """What the files of a series hold."""

    NOTHING = 0
    MODEL = enum.auto()
    TENSORS = enum.auto()  # a dict of them, which may be anything
    CHOSEN_KEY = enum.auto()  # weights under the key that the user gave
    OPTIMIZER = enum.auto()
    METADATA = enum.auto()
    STATE = enum.auto()  # a scheduler, a scaler or counters
    LIST_OF_SHARDS = enum.auto()
    DAMAGE = enum.auto()  # it cannot be read, and something suggests that it is a checkpoint
    DOUBT = enum.auto()  # it cannot be read, and little suggests that


@dataclass(eq=False)
class Series:
    """Files in one place whose names differ only in numbers."""

    names: list[Name]
    holds: Holds = Holds.NOTHING
    sample: Location | None = None  # the file that was opened
    error: CheckpointError | None = None  # why none could be, or why it is of no use


@dataclass
class Sampler:
    """Opens the few files of a listing that show what all of them hold. `reading.model` is a `PlainModel` or None."""

    listing: Listing
    reading: Reading
    files: OpenedFiles
    named: set[Location] = field(init=False)
    wanted: set[Location] = field(init=False)  # named, or in a named folder

    def __post_init__(self) -> None:
        self.named = set(self.listing.named)
        self.wanted = {*self.listing.named, *self.listing.searched}

    def wants(self, names: list[Name]) -> bool:
        """Whether the user asked for any of these files, by its name or by its folder."""
        return any(name.path in self.wanted for name in names)

    def present_members(self, index: Location) -> tuple[Location, ...]:
        """The files of an index that are there. If none is, all of them, so that reading it names the first."""
        members = self.listing.members.get(index, ())
        names = self.listing.folders.names(index.parent) if members else None
        present = set(names or ())
        return tuple(member for member in members if member.name in present) or members

    def open(self, path: Location) -> Envelope:
        with owning_up():
            return self.files.open(path, self.present_members(path))

    def opened(self, path: Location | None) -> Envelope | None:
        """Open a file, or return None if it cannot be read. That is refused later, if the file is needed."""
        try:
            return None if path is None else self.open(path)
        except CheckpointError:
            return None

    def narrowed(self, sets: list[FileSet]) -> list[FileSet]:
        """The sets that the user asked for. One file brings in its siblings. Several are the user's own choice."""
        kept = []
        for file_set in sets:
            chosen = [name for name in file_set.names if name.path in self.wanted]
            if chosen:
                kept.append(replace(file_set, names=chosen) if len(chosen) > 1 else file_set)
        return kept

    def describe(self, names: list[Name]) -> Series:
        """Find out what a series holds.

        One save may be damaged, or unlike the rest, so the search for a model goes on through a few others.
        """
        series, file = Series(names), names[0].path.name
        is_promising = assumptions.CHECKPOINT_SUFFIX.search(file) or assumptions.CHECKPOINT_WORD.search(file)
        firsts, other_ranks = self._candidates(names)
        for count, path in enumerate([*firsts, *other_ranks]):
            if series.sample is not None:
                is_done = count >= min(_TRIES, len(firsts))
            else:  # none could be read so far
                is_done = count >= _TRIES and not is_promising
            if is_done or Holds.MODEL in series.holds:
                break
            try:
                envelope = self.open(path)
            except CheckpointError as error:
                series.error = series.error or error
                if isinstance(error, UnreachableError):
                    path.store.forget()  # the other files may still be reached
                continue
            holds = self._held_in(envelope)
            if series.sample is None or Holds.MODEL in holds:
                series = Series(names, holds, path, explain_absence(envelope))
        if series.sample is None and series.error is not None:
            series.holds = _held_by_name(names[0].path, series.error, any(name.path in self.named for name in names))
        return series

    def _candidates(self, names: list[Name]) -> tuple[list[Location], list[Location]]:
        """The first file of each set, and some others in case none of those can be read."""
        named = [name.path for name in names if name.path in self.named]
        envelope = self.opened(named[0]) if len(named) == 1 else None
        if envelope is not None and evidence.is_whole_model(envelope, self.reading.model):
            return named, []  # its neighbours may be anything
        sets = split_into_sets(names)
        sets = [file_set for file_set in sets if self.wants(file_set.names)] or sets
        return [file_set.paths[0] for file_set in sets], sets[0].paths[1:_TRIES]

    def _held_in(self, envelope: Envelope) -> Holds:
        holds, key = Holds.NOTHING, self.reading.key
        if any(weights.is_certain for weights in envelope.weights.values()):
            holds |= Holds.MODEL
        elif assumptions.SIDE_FILE.match(envelope.path.name) and not envelope.optimizers:
            return Holds.STATE
        elif evidence.models_in(envelope) or (envelope.weights and not envelope.optimizers):
            holds |= Holds.TENSORS
        if key is not None and keys.matching(key, envelope.weights):
            holds |= Holds.CHOSEN_KEY
        if keys.has_optimizer(envelope, self.reading.optimizer_key):
            holds |= Holds.OPTIMIZER
        if envelope.layouts:
            holds |= Holds.METADATA
        if envelope.counters and not (envelope.optimizers or envelope.layouts or evidence.models_in(envelope)):
            holds |= Holds.STATE
        if listed_shards(envelope):
            holds |= Holds.LIST_OF_SHARDS
        if not envelope.weights and explain_absence(envelope) is not None:
            holds |= Holds.DOUBT
        return holds


def listed_shards(envelope: Envelope | None) -> list[Location]:
    """The files that a file stands for, if it only lists them."""
    if envelope is None or envelope.trainer is None or envelope.weights:
        return []
    return envelope.trainer.listed_files(envelope.tree, envelope.path)


def _held_by_name(path: Location, error: CheckpointError, is_named: bool) -> Holds:
    """What an unreadable file may have held. It is passed over only if neither its name nor the error suggests more."""
    has_word = bool(assumptions.CHECKPOINT_WORD.search(path.name))
    has_suffix = bool(assumptions.CHECKPOINT_SUFFIX.search(path.name)) or (has_word and path.suffix.lower() == ".bin")
    is_of_another_kind = isinstance(error, NotACheckpointError)
    if assumptions.METADATA_FILE.search(path.name) and not is_of_another_kind:
        return Holds.METADATA | Holds.DAMAGE
    if assumptions.SIDE_FILE.match(path.name) and path.suffix.lower() in (".pt", ".pth", ".bin"):
        return Holds.STATE | Holds.DAMAGE
    if not has_suffix and not isinstance(error, OtherSystemError | InternalError):
        return Holds.NOTHING
    if is_of_another_kind and not (has_word or is_named):
        return Holds.DOUBT
    holder = path.parent.name if path.name.startswith(".") else path.name  # a dcp folder's index has no name of its own
    return Holds.DAMAGE | (Holds.OPTIMIZER if assumptions.SURE_OPTIMIZER_FILE.search(holder) else Holds.NOTHING)
