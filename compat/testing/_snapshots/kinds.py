"""Recognise the classes of fairscale, the shims and torch without importing the first two."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer


def is_a(value: Any, *class_names: str) -> bool:
    """Whether a value's class, or one of its bases, has one of the names."""
    return any(base.__name__ in class_names for base in type(value).__mro__)


def is_fsdp(part: Any) -> bool:
    """Whether a part is the FullyShardedDataParallel of fairscale or of the shims."""
    # Ask the class, because wrappers pass attributes on.
    return is_a(part, "FullyShardedDataParallel") and hasattr(type(part), "local_metadata_dict")


def is_sharded_optimizer(part: Any) -> bool:
    """Whether a part is an OSS or a ZeroRedundancyOptimizer, whose `optim` updates this rank's parameters."""
    return isinstance(part, Optimizer) and is_a(part, "OSS", "ZeroRedundancyOptimizer")


def models_in(parts: dict[str, Any]) -> dict[str, nn.Module]:
    return {name: part for name, part in parts.items() if isinstance(part, nn.Module)}


def optimizers_in(parts: dict[str, Any]) -> dict[str, Optimizer]:
    return {name: part for name, part in parts.items() if isinstance(part, Optimizer)}


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for _, parameter in grouped_parameters(optimizer)]


def grouped_parameters(optimizer: Optimizer) -> list[tuple[int, torch.Tensor]]:
    """Each parameter of an optimizer, behind the index of its group."""
    pairs: list[tuple[int, torch.Tensor]] = []
    for index, group in enumerate(optimizer.param_groups):
        pairs += [(index, parameter) for parameter in group["params"]]
    return pairs


def held_state(optimizer: Any) -> dict[Any, Any]:
    """The state by parameter that an optimizer holds on this rank."""
    return getattr(optimizer.optim, "state", {}) if is_sharded_optimizer(optimizer) else optimizer.state


def local_state(part: Any) -> Any:
    """The state of a part as this rank holds it, which for FSDP is its shards."""
    if isinstance(part, torch.Generator):
        return part.get_state()
    return part.local_state_dict() if is_fsdp(part) else part.state_dict()
