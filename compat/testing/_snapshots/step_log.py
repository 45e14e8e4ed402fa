"""What happened inside a step and leaves no trace in the state: the gradients and the losses."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from compat._torch.modules import never_compiled
from compat.testing._snapshots.format import NO_GRADIENT, SOME_GRADIENT, ZERO_GRADIENT
from compat.testing._snapshots.kinds import grouped_parameters, is_a, is_fsdp, is_sharded_optimizer
from compat.testing._snapshots.plain import plain


class StepLog:
    """The gradients that this process's optimizers used, and the losses that it backpropagated, since `clear`."""

    def __init__(self) -> None:
        self.losses: list[float] = []
        self._gradients: dict[torch.Tensor, torch.Tensor] = {}  # by parameter
        self._overwritten: set[torch.Tensor] = set()  # the parameters whose gradients the step may have changed

    def install(self) -> None:
        """Start to listen. This patches torch for good, so it belongs inside a rank."""
        register_optimizer_step_post_hook(never_compiled(lambda optimizer, *_: self._note_gradients(optimizer)))
        backward = torch.autograd.backward

        @functools.wraps(backward)
        def noting_losses(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            for root in tensors if isinstance(tensors, list | tuple) else [tensors]:
                if isinstance(root, torch.Tensor) and root.numel() == 1:
                    self.losses.append(plain(root).sum().item())
            return backward(tensors, *args, **kwargs)

        torch.autograd.backward = noting_losses

    def clear(self) -> None:
        self.losses, self._gradients, self._overwritten = [], {}, set()

    def kind_of_gradient(self, parameter: torch.Tensor, piece: slice | None = None) -> int:
        """The kind of gradient that a parameter had, or one piece of a flat one."""
        if parameter not in self._gradients:
            return NO_GRADIENT
        gradient = self._gradients[parameter]
        values = plain(gradient if piece is None else gradient.flatten()[piece])
        return SOME_GRADIENT if values.any() else ZERO_GRADIENT

    def gradients_of(self, parameters: Iterable[tuple[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        """The gradients that some named parameters had, by name."""
        gradients = {}
        for name, parameter in parameters:
            if parameter in self._gradients and parameter not in self._overwritten:
                gradients[name] = self._gradients[parameter]
        return gradients

    def _note_gradients(self, optimizer: Optimizer) -> None:
        # A sharded optimizer has an inner one, whose hook sees exactly the parameters that this rank updates.
        if is_sharded_optimizer(optimizer) or skips_this_step(optimizer):
            return
        for group, parameter in grouped_parameters(optimizer):
            if parameter.grad is not None:
                self._gradients[parameter] = parameter.grad.detach().clone()
            if optimizer.param_groups[group].get("nesterov"):  # only with `foreach`. The momentum shows the gradient
                self._overwritten.add(parameter)


def skips_this_step(optimizer: Optimizer) -> bool:
    """Whether a scaler found an overflow. It calls `step` of a fused optimizer all the same, and not of another."""
    return bool(vars(optimizer).get("found_inf", False))


def averaged_parameters(modules: Iterable[nn.Module]) -> set[torch.Tensor]:
    """The parameters whose gradients one of these modules averages over several ranks."""
    averaged: set[torch.Tensor] = set()
    for module in modules:
        if _averages(module):
            averaged.update(module.params if is_fsdp(module) else module.parameters())  # type: ignore[arg-type]
    return averaged


def _averages(module: Any) -> bool:
    if is_fsdp(module):
        return module.world_size > 1
    is_wrapper = is_a(module, "ShardedDataParallel", "DistributedDataParallel", "FSDPModule", "DDP")
    return is_wrapper and dist.is_initialized() and dist.get_world_size(vars(module).get("process_group")) > 1
