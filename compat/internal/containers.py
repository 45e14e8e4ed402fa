"""Reach the tensors inside nested containers, and take argument lists apart."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from compat._imports import mirror_fairscale

mirror_fairscale(__name__)


class _PackingError(ValueError, AssertionError):
    """Parts that do not belong together. Code written for fairscale expects an AssertionError."""


def apply_to_type(type_fn: Callable[[Any], bool], fn: Callable[[Any], Any], container: Any) -> Any:
    """A copy of nested dicts, lists, tuples and sets, with `fn` applied to the items that `type_fn` picks."""
    visit = functools.partial(apply_to_type, type_fn, fn)  # a recursive closure would keep `fn` alive in a cycle
    if type_fn(container):
        return fn(container)
    if isinstance(container, PackedSequence):  # callers count on getting the same object back
        visit(container.data)
        return container
    if isinstance(container, dict):
        rebuilt = type(container)() if isinstance(container, OrderedDict) else {}
        for key, value in container.items():
            rebuilt[key] = visit(value)
        return rebuilt
    if isinstance(container, tuple) and hasattr(container, "_fields"):
        return type(container)(*map(visit, container))
    for kind in (list, tuple, set):
        if isinstance(container, kind):
            return kind(map(visit, container))
    return container


def apply_to_tensors(fn: Callable[[torch.Tensor], Any], container: Any) -> Any:
    """A copy of nested containers, with `fn` applied to their tensors."""
    return apply_to_type(torch.is_tensor, fn, container)


def to_np(tensor_or_container: Any) -> Any:
    """The container with arrays in place of its tensors."""
    return apply_to_tensors(lambda tensor: tensor.numpy(force=True), tensor_or_container)


def from_np(ndarray_or_container: Any) -> Any:
    """The container with tensors in place of its arrays."""
    return apply_to_type(lambda item: isinstance(item, np.ndarray), torch.from_numpy, ndarray_or_container)


def pack_kwargs(*args: Any, **kwargs: Any) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    """The keywords, and all values with the positional ones first."""
    return tuple(kwargs), (*args, *kwargs.values())


def unpack_kwargs(kwarg_keys: Sequence[str], flat_args: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The inverse of `pack_kwargs`."""
    positional = len(flat_args) - len(kwarg_keys)
    if positional < 0:
        raise _PackingError(f"{len(kwarg_keys)} keywords need more than {len(flat_args)} values")
    return flat_args[:positional], dict(zip(kwarg_keys, flat_args[positional:], strict=True))


def split_non_tensors(
    mixed: torch.Tensor | tuple[Any, ...],
) -> tuple[tuple[torch.Tensor, ...], dict[str, list[Any]] | None]:
    """The tensors of a tuple, and what `unpack_non_tensors` needs to put the rest back."""
    if isinstance(mixed, torch.Tensor):
        return (mixed,), None
    rest = {
        "is_tensor": [torch.is_tensor(item) for item in mixed],
        "objects": [item for item in mixed if not torch.is_tensor(item)],
    }
    return tuple(filter(torch.is_tensor, mixed)), rest


def unpack_non_tensors(
    tensors: tuple[torch.Tensor, ...], packed_non_tensors: dict[str, list[Any]] | None
) -> tuple[Any, ...]:
    """The inverse of `split_non_tensors`."""
    if packed_non_tensors is None:
        return tensors
    if not isinstance(packed_non_tensors, dict):
        raise _PackingError(f"expected the dict from split_non_tensors, not a {type(packed_non_tensors).__name__}")
    places = packed_non_tensors["is_tensor"]
    if sum(places) != len(tensors):
        raise _PackingError(f"{sum(places)} tensors were split off, and {len(tensors)} came back")
    sources = {True: iter(tensors), False: iter(packed_non_tensors["objects"])}
    return tuple(next(sources[is_tensor]) for is_tensor in places)
