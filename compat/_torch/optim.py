"""Optimizers, ZeroRedundancyOptimizer and the gradient scaler."""

import itertools
from collections.abc import Callable
from typing import Any

import torch


def load_state_dict_hooks(optimizer: torch.optim.Optimizer) -> tuple[list[Callable], list[Callable]]:
    """The hooks that were registered to run before and after `load_state_dict`."""
    before, after = optimizer._optimizer_load_state_dict_pre_hooks, optimizer._optimizer_load_state_dict_post_hooks
    return list(before.values()), list(after.values())


class ZeroOverrides:
    """A base that goes ahead of ZeroRedundancyOptimizer, and hands that class's private steps to the subclass.

    The subclass decides who owns each parameter, builds the rank's optimizer, and shares the updated parameters.
    """

    param_groups: list[dict[str, Any]]
    partition_parameters: Callable[[], list[list[dict[str, Any]]]]
    _build_optimizer: Callable[[], None]
    _share_parameters: Callable[[], None]
    _copy_settings: Callable[[list[dict[str, Any]], list[dict[str, Any]]], None]

    def _note_device(self, device: torch.device) -> None:
        self._default_device = device

    def _verify_and_init_params(self, params: list[dict[str, Any]]) -> list[dict[str, Any]]:
        self._all_params = []
        for group in params:
            for member in group["params"]:
                self._all_params.append(member[1] if isinstance(member, tuple) else member)  # it may come with a name
        return params

    def _verify_same_dense_param_type(self) -> None:
        """Accept mixed dtypes. Only bucket views need a single one, and they are not used."""

    def _get_is_trainable_mask(self) -> list[bool]:
        """A mask that never changes, because nothing is cached that freezing would spoil."""
        return []

    def _partition_parameters(self, params_per_rank: Any = None) -> list[list[dict[str, Any]]]:
        return self.partition_parameters()

    def _init_local_optimizer(self) -> None:
        self._build_optimizer()

    def _sync_params(self) -> None:
        self._share_parameters()

    def _sync_param_groups(
        self, src_param_groups: list[dict[str, Any]], dst_param_groups: list[dict[str, Any]]
    ) -> None:
        self._copy_settings(src_param_groups, dst_param_groups)


class GradScalerOverrides(torch.amp.GradScaler):
    """A scaler that unscales float16 gradients too, and lets a subclass revise the finding of an overflow."""

    def _agree_on_overflow(self, overflowed: torch.Tensor) -> torch.Tensor:
        return overflowed

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Step unless the gradients overflowed. A fused optimizer on the CPU does not unscale them itself.

        It would fetch the scale from the accelerator without waiting for it.
        """
        is_fused = getattr(optimizer, "_step_supports_amp_scaling", False)
        if not (is_fused and self._device != "cpu" and _has_parameters_on_cpu(optimizer)):
            return super().step(optimizer, *args, **kwargs)
        optimizer._step_supports_amp_scaling = False
        try:
            return super().step(optimizer, *args, **kwargs)
        finally:
            optimizer._step_supports_amp_scaling = True

    def _unscale_grads_(
        self, optimizer: torch.optim.Optimizer, inv_scale: torch.Tensor, found_inf: torch.Tensor, allow_fp16: bool
    ) -> dict[torch.device, torch.Tensor]:
        """Unscale the gradients, and report one overflow flag for all devices."""
        # torch's own copies do not block, and offloaded gradients would be unscaled before those reach the CPU.
        is_offloaded = _has_parameters_on_cpu(optimizer)
        operands = (inv_scale.cpu(), found_inf.cpu()) if is_offloaded else (inv_scale, found_inf)
        per_device = super()._unscale_grads_(optimizer, *operands, True)
        overflows = [overflow.to(found_inf.device) for overflow in per_device.values()]
        return {found_inf.device: self._agree_on_overflow(torch.stack([found_inf, *overflows]).max())}


def _has_parameters_on_cpu(optimizer: torch.optim.Optimizer) -> bool:
    parameters = itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups)
    return any(parameter.device.type == "cpu" for parameter in parameters)
