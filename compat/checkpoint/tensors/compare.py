"""Compare lazy tensors, and data that holds them, a block at a time."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from compat.checkpoint.plumbing.progress import Advance, unobserved
from compat.checkpoint.tensors.floats import as_floats
from compat.checkpoint.tensors.lazy import LazyTensor, Stored, to_torch
from compat.checkpoint.tensors.storage import BLOCK_BYTES

if TYPE_CHECKING:
    import torch


def blocks(tensor: LazyTensor) -> Iterator[np.ndarray]:
    step = BLOCK_BYTES // max(tensor.dtype.itemsize, 4)
    for start in range(0, tensor.numel, step):
        yield tensor.run(start, min(step, tensor.numel - start))


def alike(a: LazyTensor, b: LazyTensor) -> bool:
    return a.dtype == b.dtype and a.shape == b.shape


def view_of(tensor: LazyTensor) -> object:
    """A key that is equal for tensors that are one view of one storage."""
    if isinstance(tensor, Stored) and tensor.numel:
        return tensor.storage, tensor.start, tensor.shape, tensor.strides, tensor.dtype
    return tensor


def recorded_checksum(tensor: LazyTensor) -> int | None:
    """The checksum that the file states for exactly this tensor's bytes."""
    if isinstance(tensor, Stored) and tensor.strides is None and tensor.nbytes == tensor.storage.nbytes:
        return tensor.storage.crc
    return None


def known_to_differ(a: LazyTensor, b: LazyTensor) -> bool:
    """Whether two tensors differ, as far as that can be told without reading a value."""
    checksums = {recorded_checksum(a), recorded_checksum(b)}
    return not alike(a, b) or (len(checksums) == 2 and None not in checksums)


def same_bits(a: LazyTensor, b: LazyTensor, advance: Advance = unobserved) -> bool:
    if not alike(a, b):
        return False
    for x, y in zip(blocks(a), blocks(b), strict=True):
        if not np.array_equal(x.view(np.uint8), y.view(np.uint8)):
            return False
        advance(x.nbytes)
    return True


def same_value(a: object, b: object) -> bool:
    """Equality of plain data with tensors in it. A NaN equals itself, and a list equals a tuple."""
    if isinstance(a, LazyTensor) and isinstance(b, LazyTensor):
        if known_to_differ(a, b):
            return False
        # No two values of up to four bytes have the same CRC-32, so a step count need not be read.
        is_proven = a.nbytes <= 4 and recorded_checksum(a) is not None and recorded_checksum(b) is not None
        return is_proven or view_of(a) == view_of(b) or same_bits(a, b)
    if a is b:
        return True
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same_value(value, b[key]) for key, value in a.items())
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(same_value, a, b))
    return a == b or (a != a and b != b)


def is_constant(tensor: LazyTensor) -> bool:
    return not tensor.numel or all((block == tensor.run(0, 1)).all() for block in blocks(tensor))


class Distance(NamedTuple):
    """How far apart the values of two tensors are."""

    largest: float  # absolute difference; infinite where only one side is finite
    scale: float  # the first tensor's largest finite magnitude


def distance(a: LazyTensor, b: LazyTensor) -> Distance:
    largest = scale = 0.0
    for x, y in _widened(a, b):
        scale = max(scale, x.abs().nan_to_num_(0, 0).max().item())
        agree = (x == y) | (x.isnan() & y.isnan())
        gaps = (x - y).abs().nan_to_num_(math.inf, math.inf).masked_fill_(agree, 0)
        largest = max(largest, gaps.max().item())
    return Distance(largest, scale)


class Tolerance(NamedTuple):
    """A value may be off by `atol + rtol * abs(expected)`."""

    atol: float
    rtol: float

    def covers(self, expected: object, actual: object) -> bool:
        """Whether two floats, or two floating-point tensors, are close enough. Integers have no tolerance."""
        import torch

        if isinstance(expected, float) and isinstance(actual, float):
            return math.isfinite(expected) and abs(actual - expected) <= self.atol + self.rtol * abs(expected)
        if not (isinstance(expected, LazyTensor) and isinstance(actual, LazyTensor) and alike(expected, actual)):
            return False
        is_inexact = expected.dtype.is_floating_point or "complex" in expected.dtype.name
        return is_inexact and all(
            torch.allclose(y, x, self.rtol, self.atol, equal_nan=True) for x, y in _widened(expected, actual)
        )


class AnyNan:
    """The tolerance of a cast: all bits count, but a NaN may be any NaN. torch's own depends on the processor."""

    def covers(self, expected: object, actual: object) -> bool:
        if not isinstance(expected, LazyTensor) or not isinstance(actual, LazyTensor):
            return False
        if not expected.dtype.is_floating_point:
            return False
        for ours, theirs in zip(blocks(expected), blocks(actual), strict=True):
            unequal = ours != theirs
            if not np.isnan(as_floats(np.concatenate([ours[unequal], theirs[unequal]]), expected.dtype)).all():
                return False
        return True


def _widened(a: LazyTensor, b: LazyTensor) -> Iterator[tuple["torch.Tensor", "torch.Tensor"]]:
    import torch

    wide = torch.complex128 if "complex" in a.dtype.name else torch.float64
    for bits, other in zip(blocks(a), blocks(b), strict=True):
        yield to_torch(bits, a.dtype).to(wide), to_torch(other, b.dtype).to(wide)


def sample(tensor: LazyTensor) -> bytes:
    """The first few values."""
    return tensor.run(0, min(tensor.numel, 64)).tobytes()


def holds_no_numbers(tensor: LazyTensor) -> bool:
    """Whether every value is NaN or zero."""
    values = (to_torch(block, tensor.dtype) for block in blocks(tensor))
    return all(bool((block.isnan() | (block == 0)).all()) for block in values)
