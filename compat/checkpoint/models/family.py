"""What the converter knows about an architecture."""

from collections.abc import Callable
from dataclasses import dataclass

from compat.checkpoint.models.split_rules import Shapes, SplitRules


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    recognise: Callable[[Shapes], bool]
    split_rules: SplitRules
    part_count: Callable[[Shapes], int | None]  # where one part's shapes show it
    next_step: str


def shape_of(shapes: Shapes, suffix: str) -> tuple[int, ...] | None:
    """The shape of the first tensor whose name is `suffix`, or ends in it."""
    return next((shape for name, shape in shapes.items() if f".{name}".endswith(f".{suffix}")), None)


def parts_of_square(shape: tuple[int, ...] | None) -> int | None:
    """The number of parts, from one part's share of a square matrix that was split on dim 1."""
    if shape is None or len(shape) != 2 or not shape[1] or shape[0] % shape[1]:
        return None
    return shape[0] // shape[1]
