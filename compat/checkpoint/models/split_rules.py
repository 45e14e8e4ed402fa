"""How a model's parameters are split over tensor-parallel parts."""

import fnmatch
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

Shapes = Mapping[str, tuple[int, ...]]  # of one part


class Split(NamedTuple):
    dim: int | None  # None for a tensor that every part has whole
    blocks: int = 1  # each part holds its share of this many blocks, as in a fused K, V, Q projection


REPLICATED = Split(None)


@dataclass(frozen=True, kw_only=True)
class Plan:
    name: str
    rules: Mapping[str, Split | Callable[[Shapes], Split | None]]  # by glob pattern; the first match counts
    recognise: Callable[[Shapes], bool] = lambda shapes: False
    part_count: Callable[[Shapes], int | None] = lambda shapes: None  # where one part's shapes show it
    next_step: str | None = None

    def split(self, name: str, shapes: Shapes) -> Split | None:
        patterns = (pattern for pattern in self.rules if pattern == name or fnmatch.fnmatchcase(name, pattern))
        rule = self.rules.get(next(patterns, ""))
        return rule if rule is None or isinstance(rule, Split) else rule(shapes)


def shape_of(shapes: Shapes, suffix: str) -> tuple[int, ...] | None:
    """The shape of the first tensor whose name is `suffix`, or ends in it."""
    return next((shape for name, shape in shapes.items() if f".{name}".endswith(f".{suffix}")), None)


def parts_of_square(shape: tuple[int, ...] | None) -> int | None:
    """The number of parts, from a square matrix that was split on dim 1."""
    is_fraction = shape is not None and len(shape) == 2 and shape[1] and shape[0] % shape[1] == 0
    return shape[0] // shape[1] if is_fraction and shape else None
