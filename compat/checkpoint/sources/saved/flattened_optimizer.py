"""Optimizer state that torch saved with `flatten_optimizer_state_dict=True`, as torchtitan does.

    {"state.a.weight.exp_avg": ..., "param_groups.a.weight.lr": 0.1, "param_groups.a.bias.lr": 0.1}

Each parameter has its own copy of its group's settings, so parameters with equal settings become one group again.
"""

from collections import defaultdict
from typing import Any

from compat.checkpoint.layouts.names import innermost
from compat.checkpoint.tensors.compare import same_value

_STATE, _GROUPS = "state.", "param_groups."


def unflattened(items: dict[Any, Any]) -> dict[str, Any] | None:
    """A usual state dict, keyed by name. None if the items are no flattened optimizer."""
    if not items or not all(isinstance(key, str) and key.startswith((_STATE, _GROUPS)) for key in items):
        return None
    settings: dict[str, dict[str, Any]] = defaultdict(dict)
    for key in (key for key in items if key.startswith(_GROUPS)):
        name, _, setting = key.removeprefix(_GROUPS).rpartition(".")
        settings[name][setting] = items[key]
    state: dict[str, dict[str, Any]] = defaultdict(dict)
    for key in (key for key in items if key.startswith(_STATE)):
        path = key.removeprefix(_STATE)
        owner = innermost(path, settings)
        if not owner:
            return None
        state[owner][path[len(owner) + 1 :]] = items[key]
    return {"state": dict(state), "param_groups": _groups(settings)}


def _groups(settings: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    kinds: list[dict[str, Any]] = []
    members: list[list[str]] = []
    for name, values in settings.items():
        index = next((index for index in reversed(range(len(kinds))) if same_value(kinds[index], values)), len(kinds))
        if index == len(kinds):
            kinds.append(values)
            members.append([])
        members[index].append(name)
    groups = [{**values, "params": names} for values, names in zip(kinds, members, strict=True)]
    return [{key: value for key, value in group.items() if key != "param_names"} for group in groups]
