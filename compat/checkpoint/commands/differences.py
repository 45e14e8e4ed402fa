"""Where two checkpoints differ, in words."""

from collections.abc import Iterator
from typing import Any

from compat.checkpoint.combining.ranked import show
from compat.checkpoint.contents.checkpoint import OptimizerState
from compat.checkpoint.plumbing.progress import Advance, unobserved
from compat.checkpoint.tensors.compare import AnyNan, Tolerance, alike, distance, same_bits, same_value
from compat.checkpoint.tensors.lazy import LazyTensor

_EXACT_KEYS = ("step", "param_groups")  # counts and settings do not gather rounding errors


def differences(
    expected: Any, actual: Any, path: str, advance: Advance = unobserved, tolerance: Tolerance | AnyNan | None = None
) -> Iterator[str]:
    """Compare trees of plain data and tensors: to the bit, or with a tolerance for floating-point values."""
    if isinstance(expected, LazyTensor) and isinstance(actual, LazyTensor):
        yield from _of_tensors(expected, actual, path, advance, tolerance)
    elif isinstance(expected, dict) and isinstance(actual, dict):
        yield from _of_dicts(expected, actual, path, advance, tolerance)
    elif isinstance(expected, list | tuple) and isinstance(actual, list | tuple) and len(expected) == len(actual):
        yield from _of_dicts(dict(enumerate(expected)), dict(enumerate(actual)), path, advance, tolerance)
    elif not (same_value(expected, actual) or (tolerance and tolerance.covers(expected, actual))):
        yield f"{path} is {show(actual)}, not {show(expected)}"


def _of_tensors(
    expected: LazyTensor, actual: LazyTensor, path: str, advance: Advance, tolerance: Tolerance | AnyNan | None
) -> Iterator[str]:
    if not alike(expected, actual):
        yield f"{path} is {actual!r}, not {expected!r}"
    elif not (same_bits(expected, actual, advance) or (tolerance and tolerance.covers(expected, actual))):
        values = f": it is {show(actual)}, not {show(expected)}" if expected.numel == 1 else ""
        yield f"{path} differs, by up to {distance(expected, actual).largest:.3g}{values}"


def _of_dicts(
    expected: dict, actual: dict, path: str, advance: Advance, tolerance: Tolerance | AnyNan | None
) -> Iterator[str]:
    for key, value in expected.items():
        if key in actual:
            allowed = None if key in _EXACT_KEYS else tolerance
            yield from differences(value, actual[key], f"{path}.{key}", advance, allowed)
        else:
            yield f"{path}.{key} is missing"
    yield from (f"{path}.{key} is not expected" for key in actual if key not in expected)


def comparable(first: OptimizerState, second: OptimizerState) -> tuple[dict[str, Any], dict[str, Any]]:
    """Two optimizers as state dicts with the same kind of key: names if both have them, or else positions."""
    positional = first.names is None or second.names is None
    return (
        first.state_dict(positional=positional, with_param_names=False),
        second.state_dict(positional=positional, with_param_names=False),
    )
