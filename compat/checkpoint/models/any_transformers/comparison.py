"""Compare a checkpoint's names and shapes with a blueprint, in each of the forms that `from_pretrained` takes."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from compat.checkpoint.errors import listing
from compat.checkpoint.models.any_transformers.blueprint import Blueprint
from compat.checkpoint.models.export import Shapes
from compat.checkpoint.transforms.naming import new_name

# Older names, which every release still loads.
_SYNONYMS = {
    r"(.*LayerNorm)\.gamma$": r"\1.weight",
    r"(.*LayerNorm)\.beta$": r"\1.bias",
    r"(.*)\.weight_g$": r"\1.parametrizations.weight.original0",
    r"(.*)\.weight_v$": r"\1.parametrizations.weight.original1",
}


@dataclass
class BlueprintComparison:
    """How a checkpoint's tensors fit a blueprint, under one way of spelling their names."""

    blueprint: Blueprint
    expected: Shapes
    held: dict[str, str]  # the checkpoint's name for each of the blueprint's that it has
    added_prefix: str  # what the checkpoint's names lack of the blueprint's
    unexplained: list[str]
    lacking: list[str]
    misshapen: list[str]

    @property
    def distance(self) -> tuple[int, int]:
        """Smaller for a better fit. A tensor that is lacking or misshapen weighs more than any surplus."""
        return len(self.lacking) + len(self.misshapen), len(self.unexplained)

    def problems(self, tolerated: Collection[str] = ()) -> list[str]:
        unexplained = [name for name in self.unexplained if name not in tolerated]
        texts = [f"the architecture does not explain {listing(unexplained, 8)}"] if unexplained else []
        texts += [f"it lacks {listing(self.lacking, 8)}"] if self.lacking else []
        return texts + self.misshapen


def compare(shapes: Shapes, blueprint: Blueprint) -> BlueprintComparison:
    """The comparison that fits best: under the model's names or those in its files, and with or without its prefix."""
    prefix = f"{blueprint.prefix}." if blueprint.prefix else ""
    forms = [expected for expected in (blueprint.shapes_in_files, blueprint.shapes) if expected]
    has_a_head = any(name.startswith(prefix) for name in blueprint.shapes)
    ways = [("", ""), (prefix, "") if has_a_head else ("", prefix)]  # what to add to a name, and what to remove
    comparisons = (_compared(shapes, blueprint, expected, *way) for expected in forms for way in ways)
    return min(comparisons, key=lambda comparison: comparison.distance)


def _compared(shapes: Shapes, blueprint: Blueprint, expected: Shapes, added: str, removed: str) -> BlueprintComparison:
    """The fit where each of the checkpoint's names gains the prefix `added`, and loses the prefix `removed`."""
    known = {new_name(name, _SYNONYMS): name for name in expected}
    held, unexplained, misshapen = {}, [], []
    for name, shape in shapes.items():
        plain = new_name(name, _SYNONYMS)
        expected_name = known.get(added + plain.removeprefix(removed)) or known.get(plain)
        if expected_name is None or expected_name in held:
            unexplained.append(name)
            continue
        held[expected_name] = name
        if expected[expected_name] != shape:
            misshapen.append(f"{name} is {list(shape)}, and its config gives {list(expected[expected_name])}")
    present = set(held)
    for tie in blueprint.ties:
        if not held.keys().isdisjoint(tie):
            present.update(tie)
    lacking = []
    for name in expected:
        is_needed = name in (blueprint.head, blueprint.embedding) or not _matches(name, blueprint.may_lack)
        if is_needed and name not in present:
            lacking.append(name)
    return BlueprintComparison(blueprint, expected, held, added, unexplained, lacking, misshapen)


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def ignored_by_transformers(comparison: BlueprintComparison) -> set[str]:
    """The unexplained tensors that `from_pretrained` passes over without a word."""
    return {name for name in comparison.unexplained if _matches(name, comparison.blueprint.may_have)}


def stray_prefix(comparison: BlueprintComparison) -> str | None:
    """What a wrapper has put before the names, if that is all that is wrong with the first."""
    name = comparison.unexplained[0] if comparison.unexplained else ""
    for dot in re.finditer(r"\.", name):
        prefix, rest = name[: dot.end()], name[dot.end() :]
        if rest in comparison.expected and rest not in comparison.held:
            return prefix
    return None
