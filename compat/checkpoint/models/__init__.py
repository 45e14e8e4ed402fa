"""Architectures. To add one, write a module with a `Family`, and list it here."""

from compat.checkpoint.models import llama, opt
from compat.checkpoint.models.family import Family
from compat.checkpoint.models.split_rules import Shapes

FAMILIES = {family.name: family for family in (llama.FAMILY, opt.FAMILY)}


def recognise(shapes: Shapes) -> Family | None:
    return next((family for family in FAMILIES.values() if family.recognise(shapes)), None)


def part_count(shapes: Shapes) -> int:
    """How many tensor-parallel parts there are, where a known model's shapes show it. Otherwise 1."""
    family = recognise(shapes)
    return (family.part_count(shapes) if family else None) or 1
