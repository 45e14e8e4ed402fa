"""Undoing, for the length of a recomputation, what a script has changed since the forward pass.

A script may reuse a layer with other settings, or append to the list that it has just passed, before the backward pass
comes. Recomputing with the new values would give gradients of a function that never ran.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
import types
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from compat._torch.modules import own_buffers

ABSENT = object()

# Other objects, such as a wrapper's state or a parameter's placeholder, have owners that manage them.
_VALUE_TYPES = (int, float, str, tuple, enum.Enum, types.FunctionType, np.generic, np.ndarray, torch.dtype)
_EXACT_TYPES = frozenset({type(None), list, dict, torch.Tensor})
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_MOST_SETTINGS_IN_A_DICT = 64  # each call looks at all of them, and a larger dict is data, such as a vocabulary

# For each layer, the names that a recomputation has assigned. A count under `if is_recomputing()` must add up.
_assigned_in_recomputation: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


def _is_setting(value: Any) -> bool:
    return type(value) in _EXACT_TYPES or issubclass(type(value), _VALUE_TYPES)


@functools.lru_cache(maxsize=1024)
def _defaults_of(classes: tuple[type, ...]) -> list[str]:
    """The settings that a layer's classes hold for it, until it is given its own."""
    names = []
    for base in set(classes).difference(nn.Module.__mro__):
        for name, value in vars(base).items():
            if not name.startswith("__") and _is_setting(value) and not callable(value):
                names.append(name)
    return names


def _small_dicts_of(layer: nn.Module) -> Iterator[dict[Any, Any]]:
    """The dicts in which a layer keeps settings, as one with LoRA keeps a scale for each adapter."""
    for name, value in vars(layer).items():
        if type(value) is dict and name not in _OF_EVERY_MODULE and len(value) <= _MOST_SETTINGS_IN_A_DICT:
            yield value


class _Setting(NamedTuple):
    """A value that a layer had under a name, among its attributes or its buffers, or in a dict of its own."""

    layer: nn.Module
    table: dict[str, Any]
    name: str
    value: Any

    def is_unchanged(self) -> bool:
        return look_up(self.table, self.name) is self.value


class LayerSettings:
    """The plain attributes of some layers, `training` among them, and which tensors are their buffers."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self._settings: list[_Setting] = []
        for layer in layers:
            for table in (vars(layer), own_buffers(layer), *_small_dicts_of(layer)):
                for name, value in table.items():
                    if _is_setting(value):
                        self._settings.append(_Setting(layer, table, name, value))
            for name in _defaults_of(type(layer).__mro__):
                if name not in vars(layer):
                    self._settings.append(_Setting(layer, vars(layer), name, ABSENT))

    def forget_assigned(self) -> None:
        """Drop what was assigned since this was made. After a forward pass, that is the layers' own work."""
        self._settings = [setting for setting in self._settings if setting.is_unchanged()]

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """A context in which the layers have their earlier settings."""
        with contextlib.ExitStack() as stack:
            untouched = []
            for setting in self._settings:
                if setting.is_unchanged():
                    untouched.append(setting)
                elif setting.name not in _assigned_in_recomputation.get(setting.layer, ()):
                    replace_for_now(stack, setting.table, setting.name, setting.value)
            yield
            for setting in untouched:
                if not setting.is_unchanged():
                    _assigned_in_recomputation.setdefault(setting.layer, set()).add(setting.name)


class ArgumentContents:
    """What the lists, dicts, dataclasses and namespaces among a call's arguments hold, at any depth."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self._contents: dict[int, tuple[Any, list[Any]]] = {}  # by the container's id
        waiting = list(arguments)
        while waiting:
            value = waiting.pop()
            if isinstance(value, tuple):
                waiting += value
            elif isinstance(value, list | dict) or _has_fields_in_slots(value):
                if id(value) not in self._contents:
                    contents = _contents_of(value)
                    self._contents[id(value)] = value, contents
                    waiting += contents
            elif _is_record(value):
                waiting.append(vars(value))

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """A context in which each container holds what it did. They stay the same objects."""
        with contextlib.ExitStack() as stack:
            for container, earlier in self._contents.values():
                present = _contents_of(container)
                if list(map(id, present)) != list(map(id, earlier)):
                    stack.callback(_fill, container, present)
                    _fill(container, earlier)
            yield


def replace_for_now(stack: contextlib.ExitStack, table: dict[str, Any], name: str, value: Any) -> None:
    """Put a value into a table until the stack closes, and then put back what was there."""
    stack.callback(_put, table, name, look_up(table, name))
    _put(table, name, value)


def look_up(table: dict[str, Any], name: str) -> Any:
    """The value under a name, or `ABSENT`."""
    return table[name] if name in table else ABSENT  # noqa: SIM401  (a script module's table has no get())


def _put(table: dict[str, Any], name: str, value: Any) -> None:
    if value is ABSENT:
        table.pop(name, None)
    else:
        table[name] = value


def _is_record(value: Any) -> bool:
    """Whether this is an object that only holds values under names."""
    if isinstance(value, type | nn.Module) or not hasattr(value, "__dict__"):
        return False
    return isinstance(value, types.SimpleNamespace | collections.UserDict) or dataclasses.is_dataclass(value)


def _has_fields_in_slots(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value)) and not hasattr(value, "__dict__")


def _contents_of(container: Any) -> list[Any]:
    """A list's items, a dict's keys and then its values, or what is in a dataclass's slots."""
    if isinstance(container, list):
        return list(container)
    if isinstance(container, dict):
        return [*container.keys(), *container.values()]
    return [getattr(container, field.name, ABSENT) for field in dataclasses.fields(container)]


def _fill(container: Any, contents: list[Any]) -> None:
    """Make a container hold what `_contents_of` once gave."""
    if isinstance(container, list):
        container[:] = contents
    elif isinstance(container, dict):
        container.clear()
        size = len(contents) // 2
        for key, value in zip(contents[:size], contents[size:], strict=True):
            container[key] = value
    else:
        for field, value in zip(dataclasses.fields(container), contents, strict=True):
            if value is not ABSENT:
                object.__setattr__(container, field.name, value)
            elif hasattr(container, field.name):
                object.__delattr__(container, field.name)
