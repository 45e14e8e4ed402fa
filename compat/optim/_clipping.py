"""Clipping by the norm of gradients that are spread over ranks, for OSS and for FullyShardedDataParallel."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from compat import _collectives


@torch.no_grad()
def clip_by_total_norm(
    parameters: Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float,
    *,
    counted: Iterable[torch.Tensor],
    device: torch.device,
    group: Any,
) -> torch.Tensor:
    """Scale the gradients of `parameters` so that the total norm is at most `max_norm`, and return it as it was.

    The total is that of the `counted` parameters of all ranks in `group`, or of this rank alone if that is None.
    """
    parameters = list(parameters)
    has_doubles = any(parameter.dtype in (torch.float64, torch.complex128) for parameter in parameters)
    dtype = torch.float64 if has_doubles else torch.float32
    norms = []
    for parameter in counted:
        if parameter.grad is not None and parameter.grad.numel():
            norms.append(_norm(parameter.grad, norm_type).to(device, dtype))
    total = torch.linalg.vector_norm(torch.stack(norms or [torch.zeros((), dtype=dtype, device=device)]), norm_type)
    if group is not None:
        per_rank = total.new_zeros(dist.get_world_size(group))  # a sum of powers could overflow, and MAX can drop a NaN
        per_rank[dist.get_rank(group)] = total
        total = torch.linalg.vector_norm(_collectives.combined(per_rank, group), norm_type)

    ratio = max_norm / (total + 1e-6)
    factor = torch.where(ratio < 1, ratio, 1.0)  # unlike a clamp, this does not spread a NaN to every gradient
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.mul_(factor.to(parameter.grad.device))
    return total


def _norm(gradient: torch.Tensor, norm_type: float) -> torch.Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    return torch.linalg.vector_norm(values, norm_type, dtype=torch.promote_types(values.dtype, torch.float32))
