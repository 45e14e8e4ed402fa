"""Comparing tensors exactly."""

import torch

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """A floating-point tensor's memory as integers, among which a NaN equals itself. Other tensors stay as they are."""
    tensor = tensor.detach()
    return tensor.view(_INTEGERS[tensor.itemsize]) if tensor.is_floating_point() else tensor
