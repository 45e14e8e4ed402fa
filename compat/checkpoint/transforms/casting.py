"""`--dtype`: cast the floating-point parameters and buffers, and never the optimizer state.

Rounding is what the user asked for. A finite value that becomes infinite is not, and nor is a tensor that vanishes.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import CheckpointError, UnsupportedError
from compat.checkpoint.layouts.names import leaf
from compat.checkpoint.options import option
from compat.checkpoint.tensors import floats
from compat.checkpoint.tensors.compare import blocks
from compat.checkpoint.tensors.dtypes import BFLOAT16, DType, cast_target
from compat.checkpoint.tensors.lazy import LazyTensor
from compat.checkpoint.tensors.storage import Storage
from compat.checkpoint.transforms.carry import Change, carried

_PLACEHOLDER = "_float_tensor"  # fairseq keeps it for its dtype, and never gives it a value
_FITS_EVERY_TYPE = 65504  # float16's largest
_AT_A_TIME = 2**17  # values; a cast makes several passes over them, in the processor's cache
_FIRST_LOOK = 1024  # values; nearly always one of them shows that the tensor survives


class Rounded(LazyTensor):
    """A tensor in another floating-point type."""

    __slots__ = ("_base",)

    def __init__(self, base: LazyTensor, target: DType) -> None:
        super().__init__(target, base.shape)
        self._base = base

    def storages(self) -> Iterator[Storage]:
        return self._base.storages()

    def fill(self, start: int, out: np.ndarray) -> None:
        bits = self._base.run(start, out.size)
        with np.errstate(invalid="ignore"):  # a signalling NaN is a value like any other
            for first in range(0, out.size, _AT_A_TIME):
                part = slice(first, first + _AT_A_TIME)
                self._round(out[part], floats.as_floats(bits[part], self._base.dtype))

    def _round(self, out: np.ndarray, values: np.ndarray) -> None:
        floats.round_into(out, values, self.dtype)


class Cast(Rounded):
    """A tensor that the user casts. Reading a value that the type cannot hold raises a refusal."""

    __slots__ = ("_name",)

    def __init__(self, name: str, base: LazyTensor, target: DType) -> None:
        super().__init__(base, target)
        self._name = name

    def _round(self, out: np.ndarray, values: np.ndarray) -> None:
        are_moderate = values.min() >= -_FITS_EVERY_TYPE and values.max() <= _FITS_EVERY_TYPE  # and none is NaN
        floats.round_into(out, values, self.dtype, may_have_nan=not are_moderate)
        if not are_moderate and (lost := np.isinf(floats.as_floats(out, self.dtype)) & np.isfinite(values)).any():
            fits_bfloat16 = bool(np.isfinite(floats.rounded(values[lost], BFLOAT16)).all())
            raise self._refusal("has values that are too large for", fits_bfloat16)

    @np.errstate(invalid="ignore")
    def require_survival(self) -> None:
        """Refuse a tensor that is not all zeros, and would be."""
        base, has_values, fits_bfloat16 = self._base, False, False
        if floats.as_floats(self.run(0, min(self.numel, _FIRST_LOOK)), self.dtype).any():
            return
        for block in blocks(base):
            values = floats.as_floats(block, base.dtype)
            if floats.rounded(values, self.dtype).any():
                return
            has_values |= bool(values.any())
            fits_bfloat16 |= bool(floats.rounded(values, BFLOAT16).any())
        if has_values:
            raise self._refusal("would be all zeros, because its values are too small for", fits_bfloat16)

    def _refusal(self, problem: str, fits_bfloat16: bool) -> CheckpointError:
        wider = f", or pass {option('dtype', 'bfloat16')}" if fits_bfloat16 else ""
        return UnsupportedError(
            f"{self._name} {problem} {self.dtype}",
            advice=f"Leave out {option('dtype')}{wider}. If the model computes that tensor for itself, leave it out "
            f"with {option('exclude')}.",
        )


def cast(checkpoint: Checkpoint, dtype: object) -> Checkpoint:
    target = cast_target(dtype)

    def values(name: str, tensor: LazyTensor) -> list[LazyTensor]:
        if tensor.dtype.values_per_element > 1:
            checkpoint.findings.notice(f"{name} stays {tensor.dtype}, which torch cannot cast.")
        if not tensor.dtype.is_floating_point or tensor.dtype == target:
            return [tensor]
        if leaf(name) == _PLACEHOLDER:
            return [Rounded(tensor, target)]
        result = Cast(name, tensor, target)
        checkpoint.findings.check(result.require_survival)
        return [result]

    return carried(checkpoint, Change(values=values, moves_elements=False))


def try_casts(tensors: Iterable[LazyTensor]) -> None:
    """Read those that are cast, for a caller that must know of a refusal before it changes anything."""
    for tensor in tensors:
        if isinstance(tensor, Cast):
            for _ in blocks(tensor):
                pass
