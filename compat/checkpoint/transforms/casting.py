"""`--dtype`: cast the floating-point parameters and buffers, and never the optimizer state."""

from typing import Any

from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.tensors.dtypes import DType, cast_target
from compat.checkpoint.tensors.lazy import Computed, LazyTensor


def cast_weights(checkpoint: Checkpoint, dtype: object) -> None:
    target, weights = cast_target(dtype), checkpoint.weights
    for name, tensor in weights.items():
        if tensor.dtype.is_floating_point and tensor.dtype != target and name not in checkpoint.ties:
            weights[name] = _cast(checkpoint, name, tensor, target)
    weights |= {alias: weights[owner] for alias, owner in checkpoint.ties.items()}


def _cast(checkpoint: Checkpoint, name: str, tensor: LazyTensor, target: DType) -> LazyTensor:
    def cast(values: Any) -> Any:
        result = values.to(target.torch)
        may_overflow = target.itemsize <= tensor.dtype.itemsize and result.numel() > 0
        if may_overflow and not all(bound.isfinite() for bound in result.aminmax()):
            overflows = (result.isinf() & values.isfinite()).any()
            if overflows:
                checkpoint.findings.notice(f"{name} has values too large for {target}, which are now infinite.")
        return result

    return Computed(tensor, target, cast)
