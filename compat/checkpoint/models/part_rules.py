"""Find the rule for each tensor of a tensor-parallel model: in the user's plan, or in a known family's."""

import glob
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compat.checkpoint import models
from compat.checkpoint.errors import AmbiguousError, CheckpointError, MismatchError, listing
from compat.checkpoint.layouts.splits import REPLICATED, Rule, Split
from compat.checkpoint.models.family import Family
from compat.checkpoint.models.split_rules import Shapes, SplitRules
from compat.checkpoint.options import option

_PLAN_FORM = (
    'A plan is a JSON object from name patterns to a dim, to "replicated", or to {"dim": 0, "blocks": 3}. Blocks of '
    'unequal size are given by proportion, as in "blocks": [8, 2, 2].'
)


@dataclass(frozen=True)
class PartRules:
    """What is known about the split of one model. The user's own rules come first, and a family's fill the rest."""

    plan: SplitRules | None
    family: Family | None

    @classmethod
    def find(cls, given: str | os.PathLike[str] | dict[str, Any] | None, shapes: Shapes) -> "PartRules":
        """The rules for a model. `given` is the value of `--tensor-parallel`: a family's name, or a plan."""
        if isinstance(given, str) and given.lower() in models.FAMILIES:
            return cls(None, models.FAMILIES[given.lower()])
        return cls(None if given is None else _read_plan(given), models.recognise(shapes))

    def for_each(self, shapes: Shapes, ties: dict[str, str], situation: str) -> dict[str, Rule]:
        """A rule for every name. Tied names share theirs. `situation` begins the refusal if a rule is lacking."""
        rules = {name: self.rule_for(name, shapes) for name in shapes}
        for alias, owner in ties.items():
            rules[owner] = rules[owner] or rules[alias]
        if lacking := [name for name, rule in rules.items() if rule is None and name not in ties]:
            raise self._no_rule(lacking, shapes, situation)
        return {name: _fitted(rules[ties.get(name, name)] or REPLICATED, name, shapes[name]) for name in shapes}

    def own_rules_for(self, shapes: Shapes) -> dict[str, Rule]:
        """The user's rules, for the names that they cover."""
        rules = {name: self.plan.rule_for(name, shapes) for name in shapes} if self.plan else {}
        return {name: rule for name, rule in rules.items() if rule is not None}

    def own_rules_suffice(self, shapes: Shapes) -> bool:
        """Whether the user's rules cover every name, so that nothing is taken for granted about the model."""
        return len(self.own_rules_for(shapes)) == len(shapes)

    def rule_for(self, name: str, shapes: Shapes) -> Rule | None:
        rule = self.plan.rule_for(name, shapes) if self.plan else None
        if rule is None and self.family is not None:
            return self.family.split_rules.rule_for(name, shapes)
        return rule

    def _no_rule(self, lacking: list[str], shapes: Shapes, situation: str) -> CheckpointError:
        """The refusal of tensors without a rule, with a plan for the user to complete."""
        entries = {}
        if self.plan is not None:
            entries = {pattern: json.dumps(_as_json(rule)) for pattern, rule in self.plan.by_pattern.items()}
        for name in lacking:
            pattern = re.sub(r"(?<=\.)[0-9]+(?=\.)", "*", glob.escape(name))
            entries.setdefault(pattern, f'"? of {list(shapes[name])}"')
        lines = [f"  {json.dumps(pattern)}: {rule}," for pattern, rule in entries.items()]
        known = self.plan or self.family
        why = "nothing says which dim was split" if known is None else f"{known.name} has no rule"
        return AmbiguousError(
            f"{situation}, and {why} for {listing(lacking)}. A plan to start from:",
            details=["{", *lines[:-1], lines[-1].rstrip(","), "}"],
            advice='Replace each "? ..." with the dim that was split or with "replicated", save that as PLAN.json, and '
            f"pass {option('tensor_parallel', 'PLAN.json')}.",
        )


def _read_plan(given: str | os.PathLike[str] | dict[str, Any]) -> SplitRules:
    file = None if isinstance(given, dict) else Path(given)
    try:
        rules = given if file is None else json.loads(file.read_bytes())
        if not isinstance(rules, dict):
            raise ValueError("it is no JSON object")
        return SplitRules("the plan", {pattern: _from_json(rule) for pattern, rule in rules.items()})
    except OSError as error:
        advice = f"Pass {option('tensor_parallel')} {', '.join(models.FAMILIES)} or a plan file. {_PLAN_FORM}"
        raise CheckpointError(f"cannot be read: {error.strerror}", file=file, advice=advice) from None
    except (RecursionError, TypeError, ValueError) as error:
        raise CheckpointError(f"is not a valid plan: {error}", file=file, advice=_PLAN_FORM) from None


def _from_json(rule: Any) -> Rule:
    if rule == REPLICATED:
        return REPLICATED
    split = Split(**rule) if isinstance(rule, dict) else Split(rule)
    is_listed = isinstance(split.blocks, list | tuple)
    sizes: Any = split.blocks if is_listed else [split.blocks]
    if type(split.dim) is not int or not sizes or not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError(f"{json.dumps(rule)} is no rule")
    return Split(split.dim, tuple(sizes)) if is_listed else split


def _as_json(rule: Any) -> Any:
    return rule._asdict() if isinstance(rule, Split) else rule


def _fitted(rule: Rule, name: str, shape: tuple[int, ...]) -> Rule:
    """The rule with a dim that counts from the front. One that does not fit the shape is refused."""
    if not isinstance(rule, Split):
        return rule
    dim, blocks = rule
    if not -len(shape) <= dim < len(shape) or shape[dim] % rule.units:
        cause = f"{name} has shape {list(shape)}, which does not fit its rule: dim {dim}, blocks {json.dumps(blocks)}"
        raise MismatchError(cause, advice=f"Correct the plan. {_PLAN_FORM}")
    return Split(dim % len(shape), blocks)
