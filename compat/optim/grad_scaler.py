"""Loss scaling, on `torch.amp.GradScaler`."""

from typing import Any

import torch
import torch.distributed as dist

from compat._collectives import combined, current_accelerator
from compat._imports import mirror_fairscale
from compat._torch.optim import GradScalerOverrides

mirror_fairscale(__name__)


class GradScaler(GradScalerOverrides):
    """torch's scaler, for the accelerator or else the CPU. Unlike torch's, it accepts float16 gradients."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        device_type = current_accelerator().type
        super().__init__(device_type, init_scale, growth_factor, backoff_factor, growth_interval, enabled)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state. An empty dict, which fairscale saves on a machine without CUDA, changes nothing."""
        if state_dict:
            super().load_state_dict(state_dict)


class ShardedGradScaler(GradScaler):
    """A scaler for sharded gradients: if they overflow on any rank, every rank skips the step.

    Every rank of `process_group` must call `unscale_` and `step`.
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        process_group: Any = None,
    ) -> None:
        if isinstance(init_scale, dist.ProcessGroup):
            raise TypeError("The group was the first argument only up to fairscale 0.3.7. Pass it as `process_group=`.")
        super().__init__(init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self.group = process_group

    def _agree_on_overflow(self, overflowed: torch.Tensor) -> torch.Tensor:
        if not dist.is_initialized() or (self.group or dist.group.WORLD).size() == 1:  # type: ignore[union-attr]
            return overflowed
        return combined(overflowed, self.group, dist.ReduceOp.MAX)
