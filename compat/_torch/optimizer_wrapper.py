"""What a wrapper needs to stand in for an optimizer, and to act once at the end of each backward pass."""

from collections.abc import Callable
from typing import Any

import torch

from compat._torch.autograd import call_after_backward, pass_reaches


class OptimizerWrapper(torch.optim.Optimizer):
    """Has no groups, state or hooks of its own. They are the wrapped optimizer's, also after that has loaded others."""

    # GradScaler would leave the unscaling to a fused optimizer, through attributes that stay on the wrapper.
    _step_supports_amp_scaling = False

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer

    def __getattr__(self, name: str) -> Any:
        if name == "_optimizer":
            raise AttributeError(name)
        return getattr(self._optimizer, name)


def pass_accumulates_into(leaf: torch.Tensor) -> bool:
    """In a leaf's hook, whether the gradient goes into its `.grad`, or only to a caller of `autograd.grad`."""
    try:
        return pass_reaches(leaf)
    except RuntimeError:
        return False


def call_last_in_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, have `callback` run when the outermost pass ends, after DDP has averaged."""

    def at_end() -> None:
        outer = torch._C._current_autograd_node()  # reentrant checkpointing runs a pass inside a node of another
        if outer is None:
            call_after_backward(callback)  # behind all that was queued during the pass
            return

        def in_outer_pass(*_: object) -> None:
            handle.remove()
            call_after_backward(at_end)

        handle = outer.register_hook(in_outer_pass)

    call_after_backward(at_end)
