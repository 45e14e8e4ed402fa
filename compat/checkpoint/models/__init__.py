"""Architectures."""

from compat.checkpoint.models import llama, opt
from compat.checkpoint.models.split_rules import Plan, Shapes


def part_count(shapes: Shapes) -> int:
    """How many tensor-parallel parts there are, where a known model's shapes show it."""
    return next((plan.part_count(shapes) for plan in plans().values() if plan.recognise(shapes)), None) or 1


def plans() -> dict[str, Plan]:
    return {plan.name: plan for plan in (*llama.PLANS, *opt.PLANS)}
