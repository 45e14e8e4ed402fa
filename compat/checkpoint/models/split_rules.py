"""How a model's parameters are split over tensor-parallel parts. A plan for `--tensor-parallel` holds such rules."""

import fnmatch
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from compat.checkpoint.layouts.splits import Rule

Shapes = Mapping[str, tuple[int, ...]]  # by name


@dataclass(frozen=True)
class SplitRules:
    """Rules by glob pattern, of which the first match counts. A rule may be a function of one part's shapes."""

    name: str
    by_pattern: Mapping[str, Rule | Callable[[Shapes], Rule | None]]

    def rule_for(self, name: str, shapes: Shapes) -> Rule | None:
        for pattern, rule in self.by_pattern.items():
            if pattern == name or fnmatch.fnmatchcase(name, pattern):
                return rule(shapes) if callable(rule) else rule
        return None
