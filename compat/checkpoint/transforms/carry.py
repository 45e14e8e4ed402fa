"""Carry a change of the weights through all that refers to them: ties, buffers, module state and optimizer state."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from compat.checkpoint.contents.advice import ask_for_model, or_weights_only
from compat.checkpoint.contents.checkpoint import Checkpoint, Group, OptimizerState
from compat.checkpoint.descriptions.plain_model import ModelParameter, PlainModel
from compat.checkpoint.errors import AmbiguousError, MismatchError, UnsupportedError
from compat.checkpoint.layouts.optimizer import Entry
from compat.checkpoint.tensors.lazy import LazyTensor, Span

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Change:
    """What becomes of each name and of its values: nothing, one tensor or several."""

    names: Callable[[str], list[str]] = lambda name: [name]
    values: Callable[[str, LazyTensor], list[LazyTensor]] = lambda name, tensor: [tensor]  # one for each new name
    moves_elements: bool = True  # and so applies to elementwise optimizer state too, which a cast does not


def carried(checkpoint: Checkpoint, change: Change) -> Checkpoint:
    """A copy of the checkpoint with the change made."""
    new_names = {name: change.names(name) for name in (*checkpoint.weights, *checkpoint.module_state)}
    _require_distinct(new_names)
    weights: dict[str, LazyTensor] = {}
    ties: dict[str, str] = {}
    heirs: dict[str, str] = {}  # each old owner's first name that is kept
    for name in checkpoint.weights:
        owner = checkpoint.ties.get(name, name)
        if new_names[name]:
            heirs.setdefault(owner, owner if new_names[owner] else name)
    made = {heir: change.values(heir, checkpoint.weights[heir]) for heir in heirs.values()}
    for name in filter(new_names.get, checkpoint.weights):
        heir = heirs[checkpoint.ties.get(name, name)]
        weights.update(zip(new_names[name], made[heir], strict=True))
        if name != heir:
            ties.update(zip(new_names[name], new_names[heir], strict=True))
    origin = checkpoint.origin
    origin = replace(
        origin, splits=_by_new_name(origin.splits, change), module_state=_by_new_name(origin.module_state, change)
    )
    return replace(
        checkpoint,
        weights=weights,
        ties=ties,
        buffers={new for name in checkpoint.buffers for new in new_names.get(name, ())},
        module_state=_by_new_name(checkpoint.module_state, change),
        optimizer=_carried_optimizer(checkpoint, change, heirs),
        module_versions=_carried_versions(checkpoint.module_versions, new_names),
        model=checkpoint.model and carried_model(checkpoint.model, change),
        origin=origin,
    )


def _by_new_name(values: dict[str, T], change: Change) -> dict[str, T]:
    return {new: value for name, value in values.items() for new in change.names(name)}


def _carried_versions(versions: dict[str, Any], new_names: dict[str, list[str]]) -> dict[str, Any]:
    """A module's version follows its tensors, and so does that of each module above it that keeps its shape."""
    if all(carried_names == [name] for name, carried_names in new_names.items()):
        return versions
    moved = {}
    for name, carried_names in new_names.items():
        for new in carried_names:
            old_parts, new_parts = name.split("."), new.split(".")
            while old_parts and new_parts and old_parts.pop() == new_parts.pop():
                if (module := ".".join(old_parts)) in versions:
                    moved[".".join(new_parts)] = versions[module]
    return moved


def carried_model(model: PlainModel, change: Change) -> PlainModel:
    """What the model says about the parameters, such as which are frozen or tied, under the new names."""
    parameters: dict[str, ModelParameter] = {}
    for name, parameter in model.parameters.items():
        owners = change.names(parameter.owner) or change.names(name)
        parameters |= {
            new: parameter._replace(owner=owner) for new, owner in zip(change.names(name), owners, strict=False)
        }
    groups = model.groups and [[new for name in group for new in change.names(name)] for group in model.groups]
    order = [new for name in model.order for new in change.names(name)]
    return replace(
        model, parameters=parameters, buffers=_by_new_name(model.buffers, change), order=order, groups=groups
    )


def _require_distinct(new_names: dict[str, list[str]]) -> None:
    origins: dict[str, str] = {}
    for old, carried_names in new_names.items():
        for new in carried_names:
            if origins.setdefault(new, old) != old:
                cause = f"{origins[new]} and {old} would both be called {new}"
                raise MismatchError(cause, advice="Give them different names, or leave one out.")


def _carried_optimizer(checkpoint: Checkpoint, change: Change, heirs: dict[str, str]) -> OptimizerState | None:
    """Carry the change through the optimizer state. `heirs` has the name that stands for each tied parameter."""
    optimizer = checkpoint.optimizer
    if optimizer is None:
        return None
    if optimizer.names is None:
        if not all(_only_renames(change, name, weight) for name, weight in checkpoint.weights.items()):
            cause = "has optimizer state without names, so that state cannot follow its parameters"
            raise AmbiguousError(cause, advice=ask_for_model(checkpoint))
        return optimizer
    groups: list[Group] = []
    state: dict[str, Entry] = {}
    places = {name: place for place, name in enumerate(checkpoint.weights)}
    old_entries = dict(zip(optimizer.names, optimizer.entries, strict=True))
    for group, names in zip(optimizer.groups, optimizer.by_group(optimizer.names), strict=True):
        before = len(state)
        entries = {heirs.get(checkpoint.ties.get(name, name), name): old_entries[name] for name in names}
        order = list(entries)
        if places.keys() >= set(names) and names == sorted(names, key=places.__getitem__):
            order.sort(key=places.__getitem__)  # a tie that loses its first name moves to the place of its next one
        for heir in order:
            state.update(_carried_entry(heir, entries[heir], checkpoint.weights.get(heir), change))
        groups.append(Group(group.settings, len(state) - before))
    return replace(optimizer, groups=groups, entries=list(state.values()), names=list(state))


def _only_renames(change: Change, name: str, weight: LazyTensor) -> bool:
    return len(change.names(name)) == 1 and (not change.moves_elements or change.values(name, weight) == [weight])


def _carried_entry(name: str, entry: Entry, weight: LazyTensor | None, change: Change) -> dict[str, Entry]:
    """What becomes of one parameter's state, by the new names."""
    new_names = change.names(name)
    if weight is None or not new_names or not change.moves_elements:
        return dict.fromkeys(new_names, entry)
    is_unchanged = _only_renames(change, name, weight)
    entries: list[Entry] = [{} for _ in new_names]
    for key, value in entry.items():
        values: list[Any] = [value] * len(new_names)
        if isinstance(value, LazyTensor) and not is_unchanged:
            values = _carried_state(name, key, value, weight, change)
        for new_entry, new in zip(entries, values, strict=True):
            new_entry[key] = new
    return dict(zip(new_names, entries, strict=True))


def _carried_state(name: str, key: str, value: LazyTensor, weight: LazyTensor, change: Change) -> list[LazyTensor]:
    if value.shape == weight.shape and key != "step":
        return change.values(name, value)
    if value.numel > 1:
        cause = f"the optimizer state {key} of {name} is not elementwise, so it cannot follow its parameter"
        raise UnsupportedError(cause, advice=or_weights_only())
    return [Span(value, value.shape) for _ in change.names(name)]  # a shared step would be counted twice
