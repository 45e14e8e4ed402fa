"""Copy any value into plain data, which `torch.load` takes with its defaults."""

import dataclasses
import pickle
from collections.abc import Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

_CLASS_KEY = "<class>"  # the copy of an object is a dict, with its class's name under this key
_DEEPEST = 12  # an object can lead to any number of others
_NOT_DATA = (torch.nn.Module, torch.optim.Optimizer, FunctionType, MethodType, ModuleType)


def plain(value: Any, *, whole: bool = False) -> Any:
    """A copy of a value. Of an object that has no contents to copy, such as a function, the class's name remains.

    A DTensor becomes this rank's part or, with `whole`, all of it. Every rank then has to make the call.
    """
    return _Copier(whole).copy(value)


def plain_result(result: Any, *, whole: bool = False) -> Any:
    """A copy of what the user's `step` returned. All of it has to be comparable."""
    copier = _Copier(whole)
    copied = copier.copy(result)
    if copier.opaque_classes:
        raise ValueError(
            f"The result of the step holds a {copier.opaque_classes[0]}, whose contents cannot be compared. "
            "Return the numbers and tensors that matter."
        )
    return copied


def without_contents_of_objects(copied: Any) -> Any:
    """A copy as early recordings have it, with the name of its class in place of each object."""
    if isinstance(copied, list):
        return [without_contents_of_objects(item) for item in copied]
    if not isinstance(copied, dict):
        return copied
    if _CLASS_KEY in copied:
        return f"<{copied[_CLASS_KEY]}>"
    return {key: without_contents_of_objects(item) for key, item in copied.items()}


class _Copier:
    """Copies one value, and notes the classes of the objects in it that it cannot look into."""

    def __init__(self, whole: bool) -> None:
        self._whole = whole
        self._enclosing_objects: list[int] = []
        self.opaque_classes: list[str] = []

    def copy(self, value: Any) -> Any:
        if isinstance(value, DTensor):
            value = value.full_tensor() if self._whole else value.to_local()
        if isinstance(value, torch.Tensor):
            return value.data.to_dense().to("cpu", copy=True)
        if isinstance(value, np.ndarray | np.generic):
            return self.copy(value.tolist())
        if dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, Mapping):
            return {_plain_key(key): self.copy(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.copy(item) for item in value]
        for scalar in (bool, int, float, str):
            if isinstance(value, scalar):
                return scalar(value)
        if isinstance(value, torch.dtype):
            return str(value)
        return None if value is None else self._copy_object(value)

    def _copy_object(self, value: Any) -> Any:
        class_name = type(value).__name__
        if id(value) in self._enclosing_objects:
            return f"<{class_name}>"
        contents = _contents_of(value) if len(self._enclosing_objects) < _DEEPEST else None
        if contents is None:
            self.opaque_classes.append(class_name)
            return f"<{class_name}>"
        self._enclosing_objects.append(id(value))
        copied = self.copy(contents)
        self._enclosing_objects.pop()
        return {_CLASS_KEY: class_name, **copied}


def _plain_key(key: Any) -> int | str:
    return key if type(key) in (int, str) else str(key)


def _contents_of(value: Any) -> dict[str, Any] | None:
    """What pickling would keep of an object, or None if that is not data."""
    if isinstance(value, type):
        return {"name": value.__qualname__}
    if isinstance(value, bytes):
        return {"hex": value.hex()}
    if isinstance(value, set | frozenset):
        return {"items": sorted(value, key=repr)}
    if isinstance(value, _NOT_DATA):
        return None
    try:
        reduced = value.__reduce_ex__(4)
    except (TypeError, RuntimeError, pickle.PicklingError):
        return None
    if isinstance(reduced, str):
        return {"name": reduced}
    _, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    contents = dict(state) if isinstance(state, dict) else {"state": state}
    return {**contents, "<arguments>": arguments, "<items>": [*(items or ()), *(pairs or ())]}
