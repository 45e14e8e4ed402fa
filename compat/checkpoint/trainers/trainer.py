"""What the converter knows about a trainer: where it puts its files, and what its envelope calls things.

Whatever a record leaves out is found out from the files, as for any script. Weights, optimizer state and shard metadata
are known by their content, under any key. This is a whole record:

    Trainer(
        name="mine",
        folders=(
            Arrangement(
                weights="net/rank_(?P<rank>[0-9]+).pt",
                optimizer="adam/rank_(?P<rank>[0-9]+).pt",
                state={"progress": "progress.json"},
                mark="progress.json",  # since other scripts may name their weights alike
            ),
        ),
        recognise=lambda tree: "mine_version" in tree,
        settings_at=(("args",),),
    )

`folders` and `recognise` work apart, and either names the trainer in the report. `folders` says which files belong
together. The fields on what is inside a file, from `weights_at` to `settings_at`, count only where `recognise` is true.
A save may lack `optimizer` and `state` altogether, as one does that was pruned. Only a missing rank is refused.
"""

import functools
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from compat.checkpoint.stores import Location

Tree = dict[Any, Any]


@dataclass(frozen=True, kw_only=True)
class Arrangement:
    """How a trainer arranges the files of one checkpoint.

    Each pattern is a regular expression for a path below the checkpoint's folder.
    A group says what a number counts: `(?P<rank>...)`, `(?P<part>...)` for tensor parallelism, or `(?P<piece>...)` for
    files that each hold some of the keys. `(?P<step>...)` tells the saves apart.
    """

    weights: str
    mark: str | None = None  # a file's name in the folder that shows the trainer, where its weights have a usual name
    optimizer: str | None = None
    # Schedulers and counters in torch or JSON files, by their key in `extra`. For a key in brackets, such as
    # "(meta)", the file's own keys go there.
    state: Mapping[str, str] = field(default_factory=dict)
    copies: str | None = None  # the same weights once more, for another tool
    every_rank: str | None = None  # files that each rank writes, and that so show how many there were
    every_data_rank: str | None = None  # likewise for the data-parallel ranks
    # Those after the first. Each kind is numbered by itself, so the numbers do not say which belong together.
    further_models: str | None = None
    further_optimizers: str | None = None
    side_folder: str | None = None  # where the config and the tokenizer are, if not in the folder itself
    first_piece: int = 0
    # Whether the optimizer's file, with this top-level dict, is of the save with this number. Later saves overwrite it.
    is_of_save: Callable[[Tree, int], bool] | None = None
    cuts_rows: bool = False  # each rank's file has some rows of every parameter, as plain tensors

    @functools.cached_property
    def numbered(self) -> list[re.Pattern[str]]:
        """The patterns that say what their numbers count, each for the end of a path."""
        patterns = filter(None, [self.weights, self.optimizer, self.every_rank, *self.state.values()])
        return [at_end(pattern) for pattern in patterns if "(?P<" in pattern]

    def around(self, weights: Location) -> Location | None:
        """The checkpoint's folder, if a file has the path that this trainer gives its weights."""
        match = at_end(self.weights).search(weights.absolute().path.as_posix())
        if match is None:
            return None
        levels = match[0].count("/")
        folder = weights if len(weights.path.parts) >= levels else weights.absolute()
        for _ in range(levels):
            folder = folder.parent
        return folder


@functools.cache
def at_end(pattern: str) -> re.Pattern[str]:
    """Compile a pattern so that it matches the last components of a path."""
    return re.compile(rf"/(?:{pattern})\Z")


class AsTrained(NamedTuple):
    """How an optimizer knew weights that were saved in another tool's form."""

    names: dict[str, str]  # the trainer's name for each saved one, in the order of the other tool's model
    order: list[str]  # the trainer's names, in the order of its own model
    rotary_head_rows: int | None  # if the rows of q_proj and k_proj were put into transformers' order


@dataclass(frozen=True, kw_only=True)
class Trainer:
    """One trainer: where it puts its files, and what is in them."""

    name: str
    folders: tuple[Arrangement, ...] = ()  # one for each way in which it saves
    recognise: Callable[[Tree], bool] = lambda tree: False  # by a file's top-level dict
    weights_at: tuple[str, ...] | None = None  # where the file holds other weights too
    criterion_at: tuple[str, ...] | None = None  # a module whose parameters follow the model's in the optimizer
    prepare: Callable[[Tree, Location], Tree] = lambda tree, path: tree  # into one state dict with one set of metadata
    children: tuple[str, ...] = ()  # the state dicts below `weights_at` that `prepare` joins, and that --key may pick
    restore: Callable[[Tree], Tree] = lambda tree: tree  # the way back, for --keep-layout
    listed_files: Callable[[Tree, Location], list[Location]] = lambda tree, path: []  # if the file is an index
    # The file with the rest of the model, if a file holds only one rank's experts.
    shared_file: Callable[[Location], Location | None] = lambda path: None
    settings_at: tuple[tuple[str, ...], ...] = ()  # the model's settings are at the first of these that has any
    ties: Callable[[Tree], dict[str, str]] = lambda settings: {}  # those that shard metadata omits, alias to owner
    expert_count: Callable[[Tree], int | None] = lambda settings: None
    optimizes_in_order: bool = False  # an optimizer with one group has all of the model's parameters, in its order
    # For weights that it converts as it saves them, from their names and the config: how it trained them.
    as_trained: Callable[[Collection[str], Tree], AsTrained | None] | None = None
    gathers_optimizer: bool = False  # its loader wants FSDP state as gather_full_optim_state_dict gives it
    without_fairscale: str | None = None  # what to change where the files need no conversion
