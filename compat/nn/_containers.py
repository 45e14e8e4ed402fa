"""Tensors inside the arguments and results of a module."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch


def map_tensors(
    value: Any,
    change: Callable[[torch.Tensor], torch.Tensor],
    *,
    in_place: bool = False,
    enters: Callable[[Any], bool] | None = None,
) -> Any:
    """Apply `change` to the tensors in tuples, lists, sets, dicts and dataclasses, or in those that `enters` picks.

    A container in which nothing changes stays the same object, because models use them as caches. With `in_place`, so
    does every mutable container.
    """
    if isinstance(value, torch.Tensor):
        return change(value)
    if enters is not None and not enters(value):
        return value
    changed = {}
    for key, old in _items(value):
        new = map_tensors(old, change, in_place=in_place, enters=enters)
        if new is not old:
            changed[key] = new
    if not changed:
        return value
    if isinstance(value, tuple):
        items = [changed.get(index, item) for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    result = value if in_place else copy.copy(value)
    if isinstance(result, set):
        members = [changed.get(index, member) for index, member in enumerate(value)]
        result.clear()
        result.update(members)
        return result
    for key, new in changed.items():
        if isinstance(result, list | dict):
            result[key] = new
        else:
            object.__setattr__(result, key, new)
    return result


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors that `map_tensors` reaches, each once and in order."""
    by_id: dict[int, torch.Tensor] = {}
    map_tensors(value, lambda tensor: by_id.setdefault(id(tensor), tensor))
    return list(by_id.values())


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, tuple | list | set):
        return list(enumerate(value))
    if isinstance(value, dict):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type | torch.nn.Module):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return []
