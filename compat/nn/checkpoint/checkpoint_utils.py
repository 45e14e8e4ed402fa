"""Help for frameworks that checkpoint activations themselves."""

from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from compat._imports import mirror_fairscale
from compat._torch.modules import is_batch_norm


def patch_batchnorm(module: nn.Module) -> list[RemovableHandle]:
    """Stop batch norms from updating their statistics while gradients are off, and return the hooks' handles.

    Reentrant checkpointing runs a module first without gradients and then with them, so the statistics are updated
    once. A batch norm with a `disable_patch_batchnorm` attribute is left alone.
    """
    handles = []
    for layer in module.modules():
        if is_batch_norm(layer) and not hasattr(layer, "disable_patch_batchnorm"):
            handles.append(layer.register_forward_pre_hook(_pause_statistics))
            handles.append(layer.register_forward_hook(_resume_statistics, always_call=True))
    return handles


def _pause_statistics(layer: Any, inputs: Any) -> None:
    if layer.track_running_stats and not torch.is_grad_enabled():
        layer.track_running_stats, layer._statistics_are_paused = False, True


def _resume_statistics(layer: Any, inputs: Any, output: Any) -> None:
    if vars(layer).pop("_statistics_are_paused", False):
        layer.track_running_stats = True


mirror_fairscale(__name__)
