"""Merge tensor-parallel parts by a plan. No file says which dim was split, so none is ever guessed."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

from compat.checkpoint import copies, models
from compat.checkpoint.advice import ONE_SAVE, WEIGHTS_ONLY, ask_for_model
from compat.checkpoint.contents import Checkpoint, OptimizerState
from compat.checkpoint.errors import AmbiguousError, CheckpointError, MismatchError, UnsupportedError, listing
from compat.checkpoint.models.split_rules import REPLICATED, Plan, Shapes, Split
from compat.checkpoint.plain_model import PlainModel
from compat.checkpoint.ranked import Ranked, first_difference, require_distinct, show
from compat.checkpoint.tensors.lazy import LazyTensor, concatenate

_DRIFT = 0.1  # published Llama 3 70B parts have norms that differ by about 1e-2
_PLAN_FORM = 'A plan is a JSON object from name patterns to a dim, to "replicated", or to {"dim": 0, "blocks": 3}.'
_MOST_RULES_SHOWN = 30


def read_plan(given: str | os.PathLike[str] | dict[str, Any] | None, shapes: Shapes) -> Plan | None:
    """The plan that the user gave, or else the one that recognises these names."""
    known = models.plans()
    if given is None:
        return next((plan for plan in known.values() if plan.recognise(shapes)), None)
    if isinstance(given, str) and given.lower() in known:
        return known[given.lower()]
    file = None if isinstance(given, dict) else Path(given)
    try:
        rules = given if file is None else json.loads(file.read_bytes())
        if not isinstance(rules, dict):
            raise ValueError("it is no JSON object")
        return Plan(name="the plan", rules={pattern: _split(rule) for pattern, rule in rules.items()})
    except OSError as error:
        advice = f"Pass --tensor-parallel {', '.join(known)} or a plan file. {_PLAN_FORM}"
        raise CheckpointError(f"cannot be read: {error.strerror}", file=file, advice=advice) from None
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"is not a valid plan: {error}", file=file, advice=_PLAN_FORM) from None


def _split(rule: Any) -> Split:
    if rule == "replicated":
        return REPLICATED
    split = Split(**rule) if isinstance(rule, dict) else Split(rule)
    if type(split.dim) is not int or type(split.blocks) is not int or split.blocks < 1:
        raise ValueError(f"{json.dumps(rule)} is no rule")
    return split


def splits(plan: Plan | None, shapes: Shapes, ties: dict[str, str], parts: Ranked) -> dict[str, Split]:
    """A rule for every name. Tied names share theirs."""
    rules = {name: plan.split(name, shapes) if plan else None for name in shapes}
    for alias, owner in ties.items():
        rules[alias] = rules[owner] = rules[owner] or rules[alias]
    if lacking := [name for name, rule in rules.items() if rule is None and name not in ties]:
        raise _no_rule(plan, lacking, shapes, parts)
    resolved = {}
    for name, rule in rules.items():
        dim, blocks = rule or REPLICATED
        if dim is not None and (not -len(shapes[name]) <= dim < len(shapes[name]) or shapes[name][dim] % blocks):
            cause = f"{name} has shape {list(shapes[name])}, which does not fit its rule: dim {dim}, {blocks} blocks"
            raise MismatchError(cause, file=parts.files[0], advice=f"Correct the plan. {_PLAN_FORM}")
        resolved[name] = Split(None if dim is None else dim % len(shapes[name]), blocks)
    return resolved


def _no_rule(plan: Plan | None, lacking: list[str], shapes: Shapes, parts: Ranked) -> CheckpointError:
    patterns: dict[str, str] = {}
    for name in lacking:
        patterns.setdefault(re.sub(r"(?<=\.)[0-9]+(?=\.)", "*", name), name)
    shown = list(patterns.items())[:_MOST_RULES_SHOWN]
    lines = [f'  {json.dumps(pattern)}: "? of {list(shapes[name])}",' for pattern, name in shown]
    why = "nothing says which dim was split" if plan is None else f"{plan.name} has no rule"
    return AmbiguousError(
        f"is one of {len(parts)} tensor-parallel parts, and {why} for {listing(lacking)}. A plan to start from:",
        file=parts.files[0],
        details=["{", *lines[:-1], lines[-1].rstrip(","), "}"],
        advice='Replace each "? ..." with the dim that was split or with "replicated", save that as PLAN.json, and '
        "pass --tensor-parallel PLAN.json.",
    )


def model_of_one_part(model: PlainModel, plan: Plan | None, parts: Ranked, held: Shapes) -> PlainModel:
    """`--model` describes the whole model. `held` are the shapes in a part's file, which some rules depend on."""
    shapes = {name: parameter.shape for name, parameter in model.parameters.items()}
    ties = {name: parameter.owner for name, parameter in model.parameters.items() if parameter.owner != name}
    seen = {name: shape for name, shape in held.items() if name in shapes and len(shape) == len(shapes[name]) > 1}
    cut = {}
    for name, (dim, blocks) in splits(plan, {**shapes, **seen}, ties, parts).items():
        shape = list(shapes[name])
        if dim is not None:
            if shape[dim] % (len(parts) * blocks):
                cause = f"the model's {name} of shape {shape} does not divide into {len(parts)} parts on dim {dim}"
                raise MismatchError(cause, file=parts.files[0], advice="Check for missing parts, --model and the plan.")
            shape[dim] //= len(parts)
        cut[name] = model.parameters[name]._replace(shape=tuple(shape))
    return replace(model, parameters=cut)


def require_all_parts(parts: Ranked, plan: Plan | None, shapes: Shapes) -> None:
    count = plan.part_count(shapes) if plan else None
    if count is not None and count > len(parts):
        raise parts.incomplete(count)
    parts.require_complete()


def merge_parts(parts: Ranked[Checkpoint], plan: Plan | None) -> Checkpoint:
    first, findings = parts.first, parts.first.findings
    shapes = {name: tensor.shape for name, tensor in first.weights.items()}
    parts.require_same(
        lambda part: dict.fromkeys(part.weights), lambda *pair: f"another model ({first_difference(*pair)})"
    )
    rules = splits(plan, shapes, first.ties, parts)
    require_all_parts(parts, plan, shapes)
    tensors = parts.map(lambda part: part.weights)
    own = [name for name in shapes if name not in first.ties]
    merged = {name: _merged(tensors.map(itemgetter(name)), rules[name], name) for name in own}
    replicated = [name for name in own if rules[name].dim is None]
    copies.compare_buffers(tensors, [name for name in replicated if name in first.buffers], findings)
    copies.compare_weights(
        tensors, [n for n in replicated if n not in first.buffers], findings, _DRIFT, _not_replicated
    )
    if cut := [name for name in own if rules[name].dim is not None]:
        require_distinct(tensors.map(lambda part: [part[name] for name in cut]), findings)
    weights = {name: merged[first.ties.get(name, name)] for name in shapes}
    return replace(first, weights=weights, optimizer=_merged_optimizer(parts, rules))


def _not_replicated(name: str, file: Path, first: Path) -> CheckpointError:
    advice = f"If it is split, give it a dim in a plan for --tensor-parallel. Otherwise: {ONE_SAVE}"
    return MismatchError(f"{name} should be replicated, and differs from its copy in {first}", file=file, advice=advice)


def _merged(tensors: Ranked[LazyTensor], rule: Split, label: str) -> LazyTensor:
    tensors.require_same(repr, lambda odd, usual: f"{label} is {odd} here and {usual} there")
    return tensors.first if rule.dim is None else concatenate(tensors.values, rule.dim, rule.blocks)


def _merged_optimizer(parts: Ranked[Checkpoint], rules: dict[str, Split]) -> OptimizerState | None:
    held = parts.map(lambda part: part.optimizer).where(bool)
    findings = parts.first.findings
    if len(held) < len(parts):
        if held.values:
            findings.notice("Only some parts have optimizer state, so the output has none.")
        return None
    optimizers: Ranked[Any] = held
    first: OptimizerState = optimizers.first
    if first.names is None:
        cause = "has optimizer state without names, so the plan cannot be applied to it"
        raise AmbiguousError(cause, file=parts.files[0], advice=ask_for_model(parts.first))
    optimizers.require_same(
        lambda own: (own.names, own.groups), lambda *_: "its optimizer has other groups or settings"
    )
    entries = []
    for position, name in enumerate(first.names):
        own = optimizers.map(lambda optimizer: optimizer.entries).map(itemgetter(position))
        own.require_same(dict.fromkeys, lambda *pair: f"in the optimizer state, {first_difference(*pair)}")
        shape = parts.first.weights[name].shape
        entries.append(
            {
                key: _merged_state(own.map(itemgetter(key)), rules[name], shape, f"{key} of {name}", parts)
                for key in own.first
            }
        )
    return replace(first, entries=entries)


def _merged_state(values: Ranked[Any], rule: Split, shape: Iterable[int], label: str, parts: Ranked[Checkpoint]) -> Any:
    value = values.first
    if not isinstance(value, LazyTensor) or label.startswith("step ") or (value.numel == 1 and value.shape != shape):
        values.require_same(lambda own: own, lambda odd, usual: f"{label} is {show(odd)} here and {show(usual)} there")
        return value
    if value.shape != shape:
        cause = f"the optimizer state {label} is not elementwise, so its parts cannot be merged"
        raise UnsupportedError(cause, file=values.files[0], advice=WEIGHTS_ONLY)
    if rule.dim is None:
        copied = values.map(lambda tensor: {label: tensor})
        copies.compare_weights(copied, [label], parts.first.findings, float("inf"), _not_replicated)
    return _merged(values, rule, label)
