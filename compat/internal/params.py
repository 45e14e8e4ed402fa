"""Small helpers for parameters, their gradients and their optimizer state."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from compat._imports import mirror_fairscale

mirror_fairscale(__name__)


@dataclass
class Workhandle:
    """A collective that is under way, and what to call when it has finished."""

    handle: Any
    callback: Callable[..., Any] | None = None


def get_global_rank(group: Any, rank: int) -> int:
    """The rank in the job of a group's rank."""
    return rank if group is dist.group.WORLD else dist.get_global_rank(group, rank)


def recursive_copy_to_device(value: Any, non_blocking: bool, device: torch.device) -> Any:
    """Nested lists, tuples and mappings as plain ones, with their tensors on `device`."""
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=non_blocking)
    if isinstance(value, Mapping):
        return {key: recursive_copy_to_device(item, non_blocking, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [recursive_copy_to_device(item, non_blocking, device) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def calc_grad_norm(parameters: torch.Tensor | Iterable[torch.Tensor], p: float) -> torch.Tensor:
    """The p-norm of this rank's gradients as one vector. It is summed in at least float32, and has their dtype."""
    if isinstance(parameters, torch.Tensor):
        parameters = [parameters]
    gradients = [parameter.grad.detach() for parameter in parameters if parameter.grad is not None]
    if not gradients:
        return torch.tensor(0.0)
    norms = [
        torch.linalg.vector_norm(gradient, float(p), dtype=torch.promote_types(gradient.dtype, torch.float32))
        for gradient in gradients
    ]
    return torch.linalg.vector_norm(torch.stack(norms), float(p)).to(gradients[0].dtype)
