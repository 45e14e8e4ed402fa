"""Merge tensor-parallel parts, by a rule for each name. No file says which dim was split, so none is ever guessed."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from operator import itemgetter
from typing import Any

from compat.checkpoint.combining import replicas
from compat.checkpoint.combining.ranked import Ranked, first_difference, require_distinct, show
from compat.checkpoint.contents.advice import ONE_SAVE, ask_for_model, or_weights_only
from compat.checkpoint.contents.checkpoint import Checkpoint, OptimizerState
from compat.checkpoint.errors import AmbiguousError, CheckpointError, MismatchError, UnsupportedError
from compat.checkpoint.layouts.experts import in_expert_order, parse_expert
from compat.checkpoint.layouts.splits import REPLICATED, Rule, Split
from compat.checkpoint.options import option
from compat.checkpoint.policy import assumptions
from compat.checkpoint.stores import Location
from compat.checkpoint.tensors.lazy import LazyTensor, concatenate


def merge_parts(parts: Ranked[Checkpoint], rules: dict[str, Rule]) -> Checkpoint:
    """Join the parts. Replicated tensors are compared. A name without a rule is an expert that only one part has."""
    first, findings = parts.first, parts.first.findings
    tensors = parts.map(lambda part: part.weights)
    owners = [name for name in rules if name not in first.ties]
    merged = {name: _merged(tensors.map(itemgetter(name)), rules[name], name) for name in owners}
    replicated = [name for name in owners if rules[name] == REPLICATED]
    replicas.compare_weights(
        tensors, [name for name in replicated if name in first.buffers], findings, 0, _not_replicated
    )
    parameters = [name for name in replicated if name not in first.buffers]
    replicas.compare_weights(tensors, parameters, findings, assumptions.PART_DRIFT, _not_replicated)
    if cut := [name for name in owners if rules[name] != REPLICATED]:
        require_distinct(tensors.map(lambda part: [part[name] for name in cut]), findings)
    weights = {name: tensor for part in tensors.values for name, tensor in part.items()}
    weights |= {name: merged[first.ties.get(name, name)] for name in rules}
    if len(weights) == len(rules):
        return replace(first, weights=weights, optimizer=_merged_optimizer(parts, rules))
    if any(part.optimizer is not None for part in parts.values):
        cause = "has optimizer state for experts that only this part holds, and that is not merged"
        raise UnsupportedError(cause, file=parts.files[0], advice=or_weights_only())
    layers = {expert.layer for name in weights if name not in rules and (expert := parse_expert(name))}
    return replace(first, weights={name: weights[name] for name in in_expert_order(weights, layers)})


def experts_of_one_part(parts: Ranked[Checkpoint]) -> set[str]:
    """The tensors of experts that the parts divide among them, so that each is whole in one."""
    holders = Counter(name for part in parts.values for name in part.weights if parse_expert(name))
    if any(1 < count < len(parts) for count in holders.values()):
        cause = "has experts that some of the other parts hold too, and not all, so they are cut in two ways"
        raise UnsupportedError(cause, file=parts.files[0], advice="Merge the parts with the code that trained them.")
    return {name for name, count in holders.items() if count < len(parts)}


def _not_replicated(name: str, file: Location, first: Location) -> CheckpointError:
    advice = f"If it is split, give it a dim in a plan for {option('tensor_parallel')}. Otherwise: {ONE_SAVE}"
    return MismatchError(f"{name} should be replicated, and differs from its copy in {first}", file=file, advice=advice)


def _state_differs(label: str, file: Location, first: Location) -> CheckpointError:
    cause = f"the optimizer state {label} should be replicated, and differs from its copy in {first}"
    return MismatchError(cause, file=file, advice=f"{ONE_SAVE} {or_weights_only()}")


def _merged(tensors: Ranked[LazyTensor], rule: Rule, label: str) -> LazyTensor:
    tensors.require_same(repr, lambda odd, usual: f"{label} is {odd} here and {usual} there")
    return concatenate(tensors.values, rule.dim, rule.proportions) if isinstance(rule, Split) else tensors.first


def _merged_optimizer(parts: Ranked[Checkpoint], rules: dict[str, Rule]) -> OptimizerState | None:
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
        lambda state: (state.names, state.groups), lambda *_: "its optimizer has other groups or settings"
    )
    entries = []
    for position, name in enumerate(first.names):
        of_parts = optimizers.map(lambda optimizer: optimizer.entries).map(itemgetter(position))
        of_parts.require_same(dict.fromkeys, lambda *pair: f"in the optimizer state, {first_difference(*pair)}")
        shape = parts.first.weights[name].shape
        entry = {}
        for key in of_parts.first:
            entry[key] = _merged_state(of_parts.map(itemgetter(key)), rules[name], shape, f"{key} of {name}", parts)
        entries.append(entry)
    return replace(first, entries=entries)


def _merged_state(values: Ranked[Any], rule: Rule, shape: Iterable[int], label: str, parts: Ranked[Checkpoint]) -> Any:
    """Merge one item of a parameter's state as its weight is merged. A scalar must agree between the parts."""
    value = values.first
    if not isinstance(value, LazyTensor) or label.startswith("step ") or (value.numel == 1 and value.shape != shape):
        values.require_same(
            lambda scalar: scalar, lambda odd, usual: f"{label} is {show(odd)} here and {show(usual)} there"
        )
        return value
    if value.shape != shape:
        cause = f"the optimizer state {label} is not elementwise, so its parts cannot be merged"
        raise UnsupportedError(cause, file=values.files[0], advice=or_weights_only())
    if rule == REPLICATED:
        copied = values.map(lambda tensor: {label: tensor})
        replicas.compare_weights(copied, [label], parts.first.findings, assumptions.PART_DRIFT, _state_differs)
    return _merged(values, rule, label)
