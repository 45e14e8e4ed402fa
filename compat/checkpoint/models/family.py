"""What the converter knows about an architecture."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from compat.checkpoint.combining.ranked import Ranked
from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.descriptions.plain_model import PlainModel
from compat.checkpoint.layouts.splits import Rule
from compat.checkpoint.models.config import GivenConfig
from compat.checkpoint.models.export import Export
from compat.checkpoint.models.split_rules import Shapes, SplitRules
from compat.checkpoint.stores import Location


class FlatPart(NamedTuple):
    """What the files show of a tensor-parallel part whose weights are flat, and have no metadata."""

    settings: dict[Any, Any]
    lengths: dict[str, int]  # of each flat parameter, on one rank
    modules: tuple[str, ...]  # as far as the state dict records them
    ranks: int
    parts: Ranked[Any]


@dataclass(frozen=True, kw_only=True)
class Family:
    """An architecture under the names of the code that trained it."""

    name: str
    recognise: Callable[[Shapes], bool]
    split_rules: SplitRules
    part_count: Callable[[Shapes], int | None]  # where one part's shapes show it
    trained_by: str  # whose names these are
    stated_part_count: Callable[[Shapes, Mapping[str, Location]], int | None] = lambda shapes, side_files: None
    review: Callable[[Checkpoint], None] = lambda checkpoint: None  # refuses weights that are not what they seem
    # The model of a flat part, from the saved settings. None if those are not this family's.
    model_of_flat: Callable[[FlatPart], PlainModel | None] = lambda part: None
    # Why a model that the user gave cannot be the one of these saved settings. None if nothing shows that.
    contradiction: Callable[[dict[Any, Any], PlainModel], str | None] = lambda settings, model: None
    # Whether a model with such names is of this family, by its settings and by the user's entries for its config.
    fits: Callable[[Checkpoint, GivenConfig], bool] = lambda checkpoint, given: True
    # The model under transformers' names, with the user's entries in its config.
    to_transformers: Callable[[Checkpoint, GivenConfig], Export]
    head_counts: Callable[[Checkpoint], list[int]]  # of its attention, as far as the files state them
    rules_for_whole: Callable[[Checkpoint], dict[str, Rule]] = lambda checkpoint: {}  # those that shapes cannot tell
    derived: tuple[str, ...] = ()  # the last components of tensors that the model computes, and that old files hold


def shape_of(shapes: Shapes, suffix: str) -> tuple[int, ...] | None:
    """The shape of the first tensor whose name is `suffix`, or ends in it."""
    return next((shape for name, shape in shapes.items() if f".{name}".endswith(f".{suffix}")), None)


def parts_of_square(shape: tuple[int, ...] | None) -> int | None:
    """The number of parts, from one part's share of a square matrix that was split on dim 1."""
    if shape is None or len(shape) != 2 or not shape[1] or shape[0] % shape[1]:
        return None
    return shape[0] // shape[1]
