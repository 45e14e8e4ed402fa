"""A `Save` says which files are one checkpoint. The survey makes it from names and neighbours, and `read` opens it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from compat.checkpoint.errors import CheckpointError
from compat.checkpoint.stores import Location


class SavedFile(NamedTuple):
    """One file of a save, with the numbers that its name gives it. A number that the name lacks is 0."""

    part: int  # of tensor parallelism
    rank: int
    piece: int  # among files that each hold some of the keys
    path: Location


class Numbering(NamedTuple):
    """What the names say about the ranks, or about the parts."""

    is_numbered: bool
    total: int | None  # as in 2-of-4


@dataclass(frozen=True)
class SavedFiles:
    """The files of one save that hold one kind of thing, in the order of their numbers."""

    files: tuple[SavedFile, ...]
    ranks: Numbering
    parts: Numbering
    is_named_as_parts: bool  # plainly, as `model_part-0` is and `tp2` is not

    @property
    def paths(self) -> list[Location]:
        return [file.path for file in self.files]


@dataclass(frozen=True)
class Companion:
    """Optimizer state or shard metadata in files of its own. The weights' own goes first, unless these are named."""

    files: SavedFiles | None = None
    is_named: bool = False
    assumed: str | None = None  # the names do not confirm that it belongs to the weights
    refusal: CheckpointError | None = None  # there are such files, and nothing says which to take
    absence: str | None = None  # what to tell the user, if the checkpoint ends up without it


@dataclass(frozen=True)
class Checklist:
    """What Meta's checklist.chk says about the weights' files."""

    md5: Mapping[Location, str] = field(default_factory=dict)
    missing: tuple[CheckpointError, ...] = ()  # the parts that it lists, and that are not there
    refusal: CheckpointError | None = None


@dataclass(frozen=True, kw_only=True)
class Save:
    """The files of one checkpoint."""

    source: Location  # its folder or its first file
    weights: SavedFiles | None = None  # None only with a refusal
    experts: SavedFiles | None = None  # each rank's own, where `weights` has what the ranks share
    optimizer: Companion = field(default_factory=Companion)
    metadata: Companion = field(default_factory=Companion)
    state: Mapping[str, SavedFiles] = field(default_factory=dict)  # schedulers and counters, by their key in `extra`
    side_files: Mapping[str, Location] = field(default_factory=dict)  # the config and the tokenizer, by their names
    members: Mapping[Location, tuple[Location, ...]] = field(default_factory=dict)  # the files behind each index
    checklist: Checklist = field(default_factory=Checklist)

    trainer: str | None = None
    cuts_rows: bool = False  # each rank's file has some rows of every parameter
    is_optimizer_alone: bool = False  # `weights` is a file of optimizer state, which converts by itself
    named: Location | None = None  # the one file with whole weights that the user named
    shared_file: Location | None = None  # a file that is absent, and is needed if `weights` has only experts

    missing: tuple[CheckpointError, ...] = ()  # what the names or an index show to be absent
    unlisted: tuple[Location, ...] = ()  # folders that could hold more of it, and cannot be listed
    refusal: CheckpointError | None = None  # why it cannot be read at all
    assumed: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    ignored: tuple[Location, ...] = ()  # the other files of the source

    @property
    def paths(self) -> list[Location]:
        """The files that `read` may open by their names."""
        kinds = [self.weights, self.experts, self.metadata.files, self.optimizer.files, *self.state.values()]
        return list(dict.fromkeys(path for files in kinds if files is not None for path in files.paths))

    @property
    def stored_files(self) -> list[Location]:
        """`paths`, and the files that are read through them."""
        return [file for path in self.paths for file in (path, *self.members.get(path, ()))]
