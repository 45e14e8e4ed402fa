"""Read a model's tensors without running any of its code, for a program that does not know that it is watched."""

import torch
from torch import nn

from compat._torch.modules import own_state
from compat.checkpoint.layouts.names import join


def held_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and persistent buffers that have values, under their names in the tree of modules."""
    tensors = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, tensor in own_state(module).items():
            if has_values(tensor):
                tensors[join(path, name)] = _shard_of(tensor)
    return tensors


def has_values(tensor: torch.Tensor) -> bool:
    return not (nn.parameter.is_lazy(tensor) or tensor.is_meta)


def _shard_of(tensor: torch.Tensor) -> torch.Tensor:
    """The shard of a parameter in which fairscale's FSDP has left a whole or 16-bit copy after a forward pass."""
    shard = getattr(tensor, "_fp32_shard", tensor)
    return tensor if (tensor.shape, tensor.dtype) == (shard.shape, shard.dtype) else shard
