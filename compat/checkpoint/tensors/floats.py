"""Casts between the common floating-point types in NumPy. They give torch's bits, without the cost of importing it."""

import numpy as np

from compat.checkpoint.tensors.dtypes import DType
from compat.checkpoint.tensors.lazy import to_torch

_BFLOAT16_NAN = 0x7FC0


def as_floats(bits: np.ndarray, dtype: DType) -> np.ndarray:
    """The exact values, in float64 if they are, and otherwise in float32."""
    if dtype.name == "bfloat16":  # the upper half of a float32
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    if dtype.numpy is None:
        return to_torch(bits, dtype).float().numpy()
    values = bits.view(dtype.numpy)
    return values.astype(np.float32) if dtype.name == "float16" else values


def round_into(out: np.ndarray, values: np.ndarray, target: DType, may_have_nan: bool = True) -> None:
    """Put the bits of the nearest values into `out`, with ties to even. As in torch, float64 goes through float32."""
    with np.errstate(all="ignore"):
        if target.itemsize == 2:
            values = values.astype(np.float32, copy=False)
        if target.numpy is not None:
            return np.copyto(out.view(target.numpy), values, casting="same_kind")
    bits = values.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    np.right_shift(rounded, 16, out=out, casting="unsafe")
    if may_have_nan:
        out[np.isnan(values)] = _BFLOAT16_NAN


def rounded(values: np.ndarray, target: DType) -> np.ndarray:
    """The values that the cast gives."""
    round_into(bits := np.empty(values.shape, target.bits), values, target)
    return as_floats(bits, target)
