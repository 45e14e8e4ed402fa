"""What the converter knows about an output format, and the options that a user gives for one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from compat.checkpoint.contents import Checkpoint, Origin
from compat.checkpoint.models.config import Entries
from compat.checkpoint.outputs.plan import OutputPlan
from compat.checkpoint.stores import Location


@dataclass(frozen=True, kw_only=True)
class Writing:
    """The writing options besides the format. Each format names those that it takes."""

    keep_layout: bool = False
    max_shard_size: int | None = None
    bare: bool = False
    parts: int | None = None
    config: Entries = field(default_factory=dict)


class Expected(NamedTuple):
    """What an output should hold of a source, and how its files other than the weights differ from that."""

    checkpoint: Checkpoint
    differences: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Format:
    name: str
    suffixes: tuple[str, ...] = ()  # of a destination that implies this format
    options: tuple[str, ...] = ()  # the fields of `Writing` that apply
    plan: Callable[[Checkpoint, Writing], OutputPlan]
    review_name: Callable[[str, Checkpoint, Writing], None] = lambda *_: None  # adds notices on the destination's name
    holds_only_weights: bool = False
    has_a_file_for_each_rank: bool = False  # when a running model is saved
    recognise: Callable[[Location, Origin], bool]  # an output that was read, by its destination and its files
    files_in: Callable[[Location], set[str]] = lambda folder: set()  # those that make up one output in a folder
    # Other formats refuse a folder with more than `files_in`. With this, all but these go into the new folder.
    replaces: Callable[[Location], set[str]] | None = None
    # The files of weights that the format's own tool takes from a folder, which may hold other checkpoints too.
    opened_in: Callable[[Location], list[Location]] = lambda folder: []
    keeps_names: bool = True
    is_bare: Callable[[Origin], bool] = lambda origin: False  # whether an output that was read comes from --bare
    # What `verify` compares with. It gets the source, the output and the entries of `--config`.
    expected: Callable[[Checkpoint, Checkpoint, Entries], Expected] = lambda source, *_: Expected(source)

    @property
    def carries_other_files(self) -> bool:
        return self.replaces is not None
