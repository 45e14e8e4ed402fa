"""Between a program's data and the form that it has in a `Checkpoint`."""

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


def like(live: Any, value: Any) -> Any:
    """Undo what the formats change, as far as the program's present value shows it.

    Arrays become tensors, enums their values and named tuples plain ones. dcp also makes keys text.
    """
    if isinstance(live, np.ndarray) and isinstance(value, torch.Tensor):
        return value.numpy()
    if isinstance(live, enum.Enum):
        return type(live)(value)
    if isinstance(live, dict) and isinstance(value, dict):
        keys = {str(key): key for key in live}
        counts = bool(live) and all(type(key) is int for key in live)
        items = {}
        for key, item in value.items():
            own = int(key) if counts and isinstance(key, str) and key.isdecimal() else keys.get(key, key)
            items[own] = like(live.get(own), item)
        return type(value)(items)
    if isinstance(live, list | tuple) and isinstance(value, list | tuple) and len(live) == len(value):
        members = list(map(like, live, value))
        return type(live)(*members) if hasattr(live, "_fields") else type(value)(members)
    return value


def saved(value: Any, where: str) -> Any:
    """As data that `torch.load` accepts with its defaults. `where` names the value in a refusal."""
    if isinstance(value, np.generic | enum.Enum):
        return saved(value.item() if isinstance(value, np.generic) else value.value, where)
    if value is None or type(value) in _ATOMS:
        return value
    if isinstance(value, str | torch.device | os.PathLike):
        return str(value)
    if isinstance(value, DTensor) and all(placement.is_replicate() for placement in value.placements):
        return saved(value.to_local(), where)
    if isinstance(value, torch.Tensor) and not isinstance(value, DTensor) and value.layout == torch.strided:
        require_dtype(value, where)
        return InMemory.of_tensor(value)
    if isinstance(value, np.ndarray) and value.dtype.name in DTYPES:
        return InMemory.of_array(value)
    if isinstance(value, torch.dtype):
        return Global("torch", str(value).removeprefix("torch."))
    if isinstance(value, torch.Size):
        return Size(value)
    if isinstance(value, Mapping | argparse.Namespace):
        pairs = (value if isinstance(value, Mapping) else vars(value)).items()
        items = {saved(key, where): saved(item, f"{where}.{key}") for key, item in pairs}
        return Counter(items) if isinstance(value, Counter) else items
    for kind in (list, tuple, set):
        if isinstance(value, kind) or (kind is set and isinstance(value, frozenset)):
            return kind(saved(item, f"{where}.{index}") for index, item in enumerate(value))
    raise UnsupportedError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold",
        advice="Pass whole tensors, numbers, text, and dicts and lists of these, such as the object's state_dict().",
    )


def require_dtype(tensor: torch.Tensor, where: str) -> DType:
    dtype = DTYPES.get(str(tensor.dtype).removeprefix("torch."))
    if dtype is None:
        raise UnsupportedError(f"{where} has dtype {tensor.dtype}, which cannot be saved", advice="Cast it first.")
    return dtype
