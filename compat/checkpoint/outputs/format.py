"""What the converter knows about an output format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from compat.checkpoint.containers.any_file import Container
from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.options import Writing
from compat.checkpoint.outputs.plan import OutputPlan
from compat.checkpoint.stores import Location


@dataclass(frozen=True, kw_only=True)
class Format:
    """One format: how it is written, which files belong to it, and what `verify` has to know of it."""

    name: str
    suffixes: tuple[str, ...] = ()  # of a destination that implies this format
    options: tuple[str, ...] = ()  # the fields of `Writing` that apply
    plan: Callable[[Checkpoint, Writing], OutputPlan]
    is_folder: Callable[[Writing], bool] = lambda writing: True
    holds_only_weights: bool = False
    has_a_file_for_each_rank: bool = False  # when a running model is saved
    config_name: str | None = None  # only for a model that another tool runs, under that tool's names

    # Of the names in a folder, those that are the weights of one output, with the one that readers open first.
    files_in: Callable[[Location, Sequence[str]], list[str]]
    # Of those, the ones that a reader opens. The others are reached through them.
    entries: Callable[[Sequence[str]], Sequence[str]] = lambda names: names[:1]
    outdates: tuple[str, ...] = ()  # files that describe the old weights, and go with them
    is_in_the_way: Callable[[str], bool] = lambda name: False  # whether the format's tool would open this other file

    # The writing options that an output shows to have been used, from its opened files.
    options_shown: Callable[[Sequence[Container], Writing], Writing] = lambda containers, writing: writing
    # The source and the options from which that output came, where only both together show it.
    as_stored: Callable[[Checkpoint, Writing, Container], tuple[Checkpoint, Writing]] = lambda source, writing, _: (
        source,
        writing,
    )
