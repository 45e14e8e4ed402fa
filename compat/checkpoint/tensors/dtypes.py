"""torch's dtypes, without torch: importing it costs more time and memory than most conversions."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(frozen=True)
class DType:
    """One of torch's dtypes, with its names in each format."""

    name: str  # torch's
    itemsize: int
    storage_class: str | None = None  # None for dtypes that torch saves in untyped storage
    safetensors: str | None = None
    values_per_element: int = 1

    @property
    def is_floating_point(self) -> bool:
        """Whether each element is one floating-point number. torch cannot compute with those that are packed."""
        return "float" in self.name and self.values_per_element == 1

    @cached_property
    def bits(self) -> np.dtype:
        """A NumPy type of the same width, to move values without interpreting them."""
        return np.dtype("c16" if self.itemsize == 16 else f"u{self.itemsize}")

    @property
    def numpy(self) -> np.dtype | None:
        known = self.name in _NUMPY_NAMES
        return np.dtype(self.name) if known else None

    @property
    def torch(self) -> Any:
        import torch

        return getattr(torch, self.name)

    def __str__(self) -> str:
        return self.name


_NUMPY_NAMES = {"bool", "float16", "float32", "float64", "complex64", "complex128"}
_NUMPY_NAMES |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}

DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("float64", 8, "DoubleStorage", "F64"),
        DType("float32", 4, "FloatStorage", "F32"),
        DType("float16", 2, "HalfStorage", "F16"),
        DType("bfloat16", 2, "BFloat16Storage", "BF16"),
        DType("float8_e4m3fn", 1, None, "F8_E4M3"),
        DType("float8_e5m2", 1, None, "F8_E5M2"),
        DType("float8_e4m3fnuz", 1, None, "F8_E4M3FNUZ"),
        DType("float8_e5m2fnuz", 1, None, "F8_E5M2FNUZ"),
        DType("float8_e8m0fnu", 1, None, "F8_E8M0"),
        DType("float4_e2m1fn_x2", 1, None, "F4", values_per_element=2),
        DType("complex128", 16, "ComplexDoubleStorage"),
        DType("complex64", 8, "ComplexFloatStorage", "C64"),
        DType("complex32", 4),
        DType("int64", 8, "LongStorage", "I64"),
        DType("int32", 4, "IntStorage", "I32"),
        DType("int16", 2, "ShortStorage", "I16"),
        DType("int8", 1, "CharStorage", "I8"),
        DType("uint64", 8, None, "U64"),
        DType("uint32", 4, None, "U32"),
        DType("uint16", 2, None, "U16"),
        DType("uint8", 1, "ByteStorage", "U8"),
        DType("bool", 1, "BoolStorage", "BOOL"),
    )
}
FLOAT32, BFLOAT16 = DTYPES["float32"], DTYPES["bfloat16"]

_CAST_TARGETS = {
    "float64": ("fp64", "double"),
    "float32": ("fp32", "float"),
    "float16": ("fp16", "half"),
    "bfloat16": ("bf16",),
}


def dtype_of(torch_dtype: object) -> DType:
    return DTYPES[str(torch_dtype).removeprefix("torch.")]


def cast_target(spelling: object) -> DType:
    """The dtype that `--dtype` names. A `torch.dtype` works too."""
    text = str(spelling).lower().removeprefix("torch.")
    for name, aliases in _CAST_TARGETS.items():
        if text == name or text in aliases:
            return DTYPES[name]
    raise ValueError(f"cannot cast to {text!r}: choose from {', '.join(_CAST_TARGETS)}")
