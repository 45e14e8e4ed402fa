"""The four ways into and out of a model parallel region. The gradient of each is another of the four."""

from typing import Any

import torch
import torch.distributed as dist

from compat._imports import mirror_fairscale
from compat.nn.model_parallel.initialize import get_model_parallel_group
from compat.nn.model_parallel.utils import split_tensor_along_last_dim


def copy_to_model_parallel_region(input_: torch.Tensor) -> torch.Tensor:
    """The input itself. Its gradient is summed over the ranks."""
    return _across_ranks(_Copy, input_)


def reduce_from_model_parallel_region(input_: torch.Tensor) -> torch.Tensor:
    """The sum over the ranks, computed in place unless the input is a leaf that needs a gradient."""
    return _across_ranks(_Reduce, input_.clone() if input_.is_leaf and input_.requires_grad else input_)


def scatter_to_model_parallel_region(input_: torch.Tensor) -> torch.Tensor:
    """This rank's piece of the last dimension."""
    return _across_ranks(_Scatter, input_)


def gather_from_model_parallel_region(input_: torch.Tensor) -> torch.Tensor:
    """All ranks' inputs, joined along the last dimension."""
    return _across_ranks(_Gather, input_)


def _across_ranks(mapping: type[torch.autograd.Function], tensor: torch.Tensor) -> torch.Tensor:
    group = get_model_parallel_group()
    return tensor if dist.get_world_size(group) == 1 else mapping.apply(tensor, group)


class _Copy(torch.autograd.Function):
    """The identity, whose gradient is summed over the ranks."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        # Autograd may hand the same tensor to other branches, so it must not be summed in place.
        return _Reduce.apply(gradient.clone(memory_format=torch.contiguous_format), ctx.group), None


class _Reduce(torch.autograd.Function):
    """The sum over the ranks, in place."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        ctx.group = group
        ctx.mark_dirty(tensor)
        dense = tensor.contiguous()
        dist.all_reduce(dense, group=group)
        return tensor if dense is tensor else tensor.copy_(dense)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _Copy.apply(gradient, ctx.group), None


class _Scatter(torch.autograd.Function):
    """This rank's piece of the last dimension."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        ctx.group = group
        piece = split_tensor_along_last_dim(tensor, dist.get_world_size(group))[dist.get_rank(group)]
        return piece.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _Gather.apply(gradient, ctx.group), None


class _Gather(torch.autograd.Function):
    """The ranks' tensors, joined along the last dimension."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        ctx.group = group
        pieces = [tensor.new_empty(tensor.shape) for _ in range(dist.get_world_size(group))]
        dist.all_gather(pieces, tensor.contiguous(), group=group)
        return torch.cat(pieces, dim=-1)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _Scatter.apply(gradient, ctx.group), None


mirror_fairscale(__name__)
