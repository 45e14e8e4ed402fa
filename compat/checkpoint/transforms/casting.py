"""`--dtype`: cast the floating-point parameters and buffers, and never the optimizer state."""

from typing import Any

from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.tensors.dtypes import DType, cast_target
from compat.checkpoint.tensors.lazy import Computed, LazyTensor
from compat.checkpoint.transforms.carry import Change, carried


def cast(checkpoint: Checkpoint, dtype: object) -> Checkpoint:
    target = cast_target(dtype)

    def values(name: str, tensor: LazyTensor) -> list[LazyTensor]:
        is_cast = tensor.dtype.is_floating_point and tensor.dtype != target
        return [_cast(checkpoint, name, tensor, target) if is_cast else tensor]

    return carried(checkpoint, Change(values=values, moves_elements=False))


def _cast(checkpoint: Checkpoint, name: str, tensor: LazyTensor, target: DType) -> LazyTensor:
    def narrowed(values: Any) -> Any:
        result = values.to(target.torch)
        may_overflow = target.itemsize <= tensor.dtype.itemsize and result.numel() > 0
        if may_overflow and not all(bound.isfinite() for bound in result.aminmax()):
            overflows = (result.isinf() & values.isfinite()).any()
            if overflows:
                checkpoint.findings.notice(f"{name} has values too large for {target}, which are now infinite.")
        return result

    return Computed(tensor, target, narrowed)
