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
class Comparison:
    blueprint: Blueprint
    expected: Shapes
    held: dict[str, str]  # the checkpoint's name for each of the blueprint's that it has
    added_prefix: str  # what the checkpoint's names lack of the blueprint's
    unexplained: list[str]
    lacking: list[str]
    misshapen: list[str]

    @property
    def distance(self) -> tuple[int, int]:
        return len(self.lacking) + len(self.misshapen), len(self.unexplained)

    def problems(self, tolerated: Collection[str] = ()) -> list[str]:
        unexplained = [name for name in self.unexplained if name not in tolerated]
        texts = [f"the architecture does not explain {listing(unexplained, 8)}"] if unexplained else []
        texts += [f"it lacks {listing(self.lacking, 8)}"] if self.lacking else []
        return texts + self.misshapen


def compare(shapes: Shapes, blueprint: Blueprint) -> Comparison:
    """The comparison that fits best: under the model's names or those in its files, and with or without its prefix."""
    prefix = f"{blueprint.prefix}." if blueprint.prefix else ""
    forms = [expected for expected in (blueprint.shapes_in_files, blueprint.shapes) if expected]
    has_a_head = any(name.startswith(prefix) for name in blueprint.shapes)
    ways = [("", ""), (prefix, "") if has_a_head else ("", prefix)]  # what to add to a name, and what to remove
    comparisons = (_compared(shapes, blueprint, expected, *way) for expected in forms for way in ways)
    return min(comparisons, key=lambda comparison: comparison.distance)


def _compared(shapes: Shapes, blueprint: Blueprint, expected: Shapes, added: str, removed: str) -> Comparison:
    known = {new_name(name, _SYNONYMS): name for name in expected}
    held, unexplained, misshapen = {}, [], []
    for name, shape in shapes.items():
        plain = new_name(name, _SYNONYMS)
        own = known.get(added + plain.removeprefix(removed)) or known.get(plain)
        if own is None or own in held:
            unexplained.append(name)
            continue
        held[own] = name
        if expected[own] != shape:
            misshapen.append(f"{name} is {list(shape)}, and its config gives {list(expected[own])}")
    covered = {name for names in blueprint.ties if not held.keys().isdisjoint(names) for name in names}
    lacking = [name for name in expected if name not in held and name not in covered]
    lacking = [
        name
        for name in lacking
        if not _matches(name, blueprint.may_lack) or name in (blueprint.head, blueprint.embedding)
    ]
    return Comparison(blueprint, expected, held, added, unexplained, lacking, misshapen)


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def ignored_by_transformers(comparison: Comparison) -> set[str]:
    """The unexplained tensors that `from_pretrained` passes over without a word."""
    return {name for name in comparison.unexplained if _matches(name, comparison.blueprint.may_have)}


def stray_prefix(comparison: Comparison) -> str | None:
    """What a wrapper has put before the names, if that is all that is wrong with the first."""
    for name in comparison.unexplained[:1]:
        for dot in (match.end() for match in re.finditer(r"\.", name)):
            if name[dot:] in comparison.expected and name[dot:] not in comparison.held:
                return name[:dot]
    return None
