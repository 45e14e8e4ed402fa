"""Convert a program's data, such as `extra`, to the form that it has in a `Checkpoint`, and back."""

import argparse
import enum
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from compat.checkpoint.containers.objects import Global, Size
from compat.checkpoint.errors import UnsupportedError
from compat.checkpoint.policy import limits
from compat.checkpoint.tensors.dtypes import DTYPES, DType
from compat.checkpoint.tensors.lazy import InMemory, LazyTensor

_ATOMS = (bool, int, float, complex, str, bytes, bytearray)


def loaded(value: Any) -> Any:
    """A saved value with real tensors, on the CPU."""
    if isinstance(value, LazyTensor):
        return value.read()
    if isinstance(value, Global):
        return getattr(torch, value.name) if value.module == "torch" and value.name in DTYPES else str(value)
    if isinstance(value, Size):
        return torch.Size(value)
    if isinstance(value, dict):
        items = {loaded(key): loaded(item) for key, item in value.items()}
        return Counter(items) if isinstance(value, Counter) else items
    if isinstance(value, list | tuple | set):
        return type(value)(map(loaded, value))
    return value


def saved(value: Any, where: str) -> Any:
    """A program's value as data that `torch.load` accepts with its defaults. `where` names it in a refusal."""
    try:
        return _saved(value, where)
    except RecursionError:
        cause = f"{where} contains itself, or is past the limit of {limits.NESTING} levels of nesting"
        raise UnsupportedError(cause, advice="Pass a flatter form of it.") from None


def changes_types(value: Any) -> bool:
    """Whether a value that `saved` accepts has anything in it that `loaded` gives back with another type."""
    if type(value) in (dict, Counter):
        return any(map(changes_types, (*value, *value.values())))
    if type(value) in (list, tuple, set):
        return any(map(changes_types, value))
    return not (value is None or type(value) in _ATOMS or isinstance(value, torch.Tensor | torch.dtype | torch.Size))


def _saved(value: Any, where: str) -> Any:
    if isinstance(value, np.datetime64 | np.timedelta64 | np.longdouble | np.clongdouble):
        raise _cannot_hold(value, where)  # a number of Python's would lose its unit or its digits
    if isinstance(value, np.generic | enum.Enum):
        return _saved(value.item() if isinstance(value, np.generic) else value.value, where)
    if value is None or type(value) in _ATOMS:
        return value
    if isinstance(value, str | torch.device | os.PathLike):
        return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    if isinstance(value, torch.dtype):
        return Global("torch", str(value).removeprefix("torch."))
    if isinstance(value, torch.Tensor | np.ndarray):
        return _saved_array(value, where)
    return _saved_container(value, where)


def _saved_array(value: torch.Tensor | np.ndarray, where: str) -> LazyTensor:
    if isinstance(value, np.ndarray):
        if value.dtype.name not in DTYPES or isinstance(value, np.ma.MaskedArray):
            raise _cannot_hold(value, where)
        return InMemory.of_array(value)
    if isinstance(value, DTensor) and all(placement.is_replicate() for placement in value.placements):
        value = value.to_local()
    if isinstance(value, DTensor) or value.layout != torch.strided:
        raise _cannot_hold(value, where)
    if value.is_meta:
        raise UnsupportedError(f"{where} is on the meta device, and has no values", advice="Leave it out.")
    require_dtype(value, where)
    return InMemory.of_tensor(value)


def _saved_container(value: Any, where: str) -> Any:
    if isinstance(value, torch.Size):
        return Size(value)
    if isinstance(value, Mapping | argparse.Namespace):
        pairs = (value if isinstance(value, Mapping) else vars(value)).items()
        items = {_saved_key(key, where): _saved(item, f"{where}.{key}") for key, item in pairs}
        if len(items) < len(pairs):
            raise UnsupportedError(f"{where} has two keys that are the same as plain data", advice="Rename one.")
        return Counter(items) if isinstance(value, Counter) else items
    if isinstance(value, set | frozenset):
        return {_saved_key(member, where) for member in value}
    if isinstance(value, list | tuple):
        members = [_saved(item, f"{where}.{index}") for index, item in enumerate(value)]
        return members if isinstance(value, list) else tuple(members)
    raise _cannot_hold(value, where)


def _saved_key(key: Any, where: str) -> Any:
    if isinstance(key, tuple):
        return tuple(_saved_key(member, where) for member in key)
    if isinstance(key, frozenset | torch.Tensor):
        raise _cannot_hold(key, f"a key of {where}")
    return _saved(key, where)


def _cannot_hold(value: Any, where: str) -> UnsupportedError:
    return UnsupportedError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold",
        advice="Pass whole tensors, numbers, text, and dicts and lists of these, such as the object's state_dict().",
    )


def require_dtype(tensor: torch.Tensor, where: str) -> DType:
    """A tensor's dtype as the formats know it. Any other is refused."""
    dtype = DTYPES.get(str(tensor.dtype).removeprefix("torch."))
    if dtype is None:
        raise UnsupportedError(f"{where} has dtype {tensor.dtype}, which cannot be saved", advice="Cast it first.")
    return dtype
