"""Cut a whole model into a new number of tensor-parallel parts."""

import glob
from collections.abc import Mapping
from typing import Any

from compat.checkpoint import models
from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import MismatchError
from compat.checkpoint.layouts.splits import Rule, Split
from compat.checkpoint.models.part_rules import PartRules
from compat.checkpoint.models.split_rules import SplitRules
from compat.checkpoint.options import option


def rules_for(checkpoint: Checkpoint, count: int) -> dict[str, Rule]:
    """The source's own split of each tensor, or else that of the user's plan or the model's family."""
    family = models.recognise(checkpoint.shapes)
    known = (family.rules_for_whole(checkpoint) if family and count > 1 else {}) | checkpoint.origin.splits
    plan = SplitRules("the plan", {glob.escape(name): rule for name, rule in known.items()}) if known else None
    return PartRules(plan, family).for_each(checkpoint.shapes, checkpoint.ties, f"is to be cut into {count} parts")


def require_whole_heads(checkpoint: Checkpoint, count: int) -> None:
    """Refuse a number of parts that would cut inside an attention head."""
    if checkpoint.origin.parts % count == 0:
        return  # each new part is some of the old ones
    family = models.recognise(checkpoint.shapes)
    counts = family.head_counts(checkpoint) if family else []
    if not counts:
        checkpoint.findings.assume(f"The files do not state the attention heads, whose number {count} has to divide.")
    for heads in counts:
        if heads % count:
            raise MismatchError(
                f"has {heads} attention heads, so {count} parts would cut inside a head",
                advice=f"Pass a divisor of that to {option('parts')}. For a Llama with shared heads, pass "
                f"{option('format', 'meta')}.",
            )


def as_plan(rules: Mapping[str, Rule]) -> dict[str, Any]:
    """The rules as a value for `--tensor-parallel`."""
    return {glob.escape(name): rule._asdict() if isinstance(rule, Split) else rule for name, rule in rules.items()}
