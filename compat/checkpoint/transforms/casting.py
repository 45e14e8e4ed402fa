"""`--dtype`: cast the floating-point parameters and buffers, and never the optimizer state.

Rounding is what the user asked for. A finite value that becomes infinite is not, and nor is a tensor that vanishes.
"""

from collections.abc import Iterable
from typing import Any

from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.errors import CheckpointError, UnsupportedError
from compat.checkpoint.layouts.names import leaf
from compat.checkpoint.options import option
from compat.checkpoint.tensors.compare import blocks
from compat.checkpoint.tensors.dtypes import DType, cast_target
from compat.checkpoint.tensors.lazy import Computed, LazyTensor, to_torch
from compat.checkpoint.transforms.carry import Change, carried

_PLACEHOLDER = "_float_tensor"  # fairseq keeps it for its dtype, and never gives it a value
_FIRST_LOOK = 1024  # values; nearly always one of them shows that the tensor survives


class Cast(Computed):
    """A tensor in another floating-point type. Reading a value that the type cannot hold raises a refusal."""

    __slots__ = ("_name",)

    def __init__(self, name: str, base: LazyTensor, target: DType) -> None:
        super().__init__(base, target, self._cast)
        self._name = name

    def _cast(self, values: Any) -> Any:
        result = values.to(self.dtype.torch)
        has_infinities = result.numel() > 0 and not all(bound.isfinite() for bound in result.aminmax())
        if has_infinities and (lost := result.isinf() & values.double().isfinite()).any():
            fits_bfloat16 = bool(values.bfloat16()[lost].isfinite().all())
            raise self._refusal("has values that are too large for", fits_bfloat16)
        return result

    def require_survival(self) -> None:
        """Refuse a tensor that is not all zeros, and would be."""
        base, has_values, fits_bfloat16 = self._base, False, False
        if to_torch(self.run(0, min(self.numel, _FIRST_LOOK)), self.dtype).any():
            return
        for block in blocks(base):
            values = to_torch(block, base.dtype)
            if values.to(self.dtype.torch).any():
                return
            has_values |= bool(values.double().any())
            fits_bfloat16 |= bool(values.bfloat16().any())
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
            return [Computed(tensor, target, lambda values: values.to(target.torch))]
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
