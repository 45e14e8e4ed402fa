"""What the converter knows about an output format, and the options that a user gives for one."""

from collections.abc import Callable
from dataclasses import dataclass

from compat.checkpoint.contents import Checkpoint, Origin
from compat.checkpoint.outputs.plan import OutputPlan
from compat.checkpoint.stores import Location


@dataclass(frozen=True, kw_only=True)
class Writing:
    """The writing options besides the format. Each format names those that it takes."""

    keep_layout: bool = False
    max_shard_size: int | None = None


@dataclass(frozen=True, kw_only=True)
class Format:
    name: str
    suffixes: tuple[str, ...] = ()  # of a destination that implies this format
    options: tuple[str, ...] = ()  # the fields of `Writing` that apply
    plan: Callable[[Checkpoint, Writing], OutputPlan]
    review_name: Callable[[str, Checkpoint, Writing], None] = lambda *_: None  # adds notices on the destination's name
    holds_only_weights: bool = False
    has_a_file_for_each_rank: bool = False  # when a running model is saved
    recognise: Callable[[Origin], bool]  # an output that was read
    files_in: Callable[[Location], set[str]] = lambda folder: set()  # those that make up one output in a folder
    carries_other_files: bool = False  # into the new folder, where other formats refuse to replace such a folder
    # What the output holds of a source, which `verify` compares. It gets the source and the output.
    as_stored: Callable[[Checkpoint, Checkpoint], Checkpoint] = lambda source, output: source
