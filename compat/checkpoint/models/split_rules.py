"""How a model's parameters are split over tensor-parallel parts. A plan for `--tensor-parallel` holds such rules."""

import fnmatch
import functools
import re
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
        """The rule of the first pattern that matches the name. None if none does."""
        literals, globs = self._patterns
        position = literals.get(name, len(literals))
        earlier = (pattern for at, pattern in globs if at < position and fnmatch.fnmatchcase(name, pattern))
        rule = self.by_pattern.get(next(earlier, name))
        return rule(shapes) if callable(rule) else rule

    @functools.cached_property
    def _patterns(self) -> tuple[dict[str, int], list[tuple[int, str]]]:
        """The position of every pattern, and those with wildcards. A plan may list thousands of plain names."""
        globs = [(at, pattern) for at, pattern in enumerate(self.by_pattern) if re.search(r"[*?[]", pattern)]
        return {pattern: at for at, pattern in enumerate(self.by_pattern)}, globs
