"""What an optimizer must not step with: state that was cut for another world size, and gradients from `no_sync()`.

A wrapper never meets its optimizer, and torch loads state of any size. A step would then fail with a bare error, or in
a fused kernel read past the end of a tensor. So a hook on all optimizers looks before they step.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from compat._torch.modules import never_compiled
from compat.nn.data_parallel._fsdp.errors import DoesNotFitError
from compat.nn.data_parallel._fsdp.unsynced import shards_with_waiting_gradients

# torch's names for state that has a value for each element. Other state may have any size.
_ELEMENTWISE = ("exp_avg", "momentum_buffer", "square_avg", "sum", "ax", "prev", "variance")

_checked: WeakIdKeyDictionary = WeakIdKeyDictionary()  # for each optimizer, the id of its state, which a load replaces


@functools.cache
def watch_optimizers() -> None:
    """Register the hook, once in a process."""
    register_optimizer_step_pre_hook(_check_before_step)


@never_compiled
def _check_before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    _check_gradients_are_reduced(optimizer)
    _check_new_state(optimizer)
    _count_the_step_as_a_write(optimizer)


def _count_the_step_as_a_write(optimizer: torch.optim.Optimizer) -> None:
    """Mark the shards as written to, so that all ranks notice the step, even one whose values stay the same.

    torch itself counts no write for a fused step, or for one through `.data`.
    """
    for group in optimizer.param_groups:
        shards = [parameter for parameter in group["params"] if getattr(parameter, "_is_sharded", False)]
        torch.autograd.graph.increment_version([shard for shard in shards if shard.grad is not None])


def _check_gradients_are_reduced(optimizer: torch.optim.Optimizer) -> None:
    waiting = shards_with_waiting_gradients()
    if waiting and any(not waiting.isdisjoint(group["params"]) for group in optimizer.param_groups):
        raise RuntimeError(
            "the optimizer cannot step after a backward pass under no_sync(), whose gradients are not reduced yet. "
            "Run the last backward pass before each step outside no_sync()."
        )


def _check_new_state(optimizer: torch.optim.Optimizer) -> None:
    """Check the sizes of the state, in the first step and after each load."""
    state = getattr(optimizer, "state", None)
    if isinstance(state, Mapping) and _checked.get(optimizer) != id(state):
        for parameter, entry in state.items():
            if hasattr(parameter, "_is_sharded") and isinstance(entry, Mapping):
                _check_entry(parameter, entry)
        _checked[optimizer] = id(state)


def _check_entry(shard: torch.Tensor, entry: Mapping[str, Any]) -> None:
    """Refuse a shard's optimizer state if it has another number of elements than the shard."""
    for key in _ELEMENTWISE:
        value = entry.get(key)
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            continue
        is_comparable = value.dim() > 0 and 1 in (value.dim(), shard.dim())  # a scalar fits any shard
        if is_comparable and value.numel() != shard.numel():
            raise DoesNotFitError(
                f"the optimizer's {key!r} has {value.numel()} elements, and its shard has {shard.numel()}. That state "
                "was saved at another world size, or with another wrapping",
                advice="Resume at the world size that saved it. If every rank's state was saved, "
                "compat.checkpoint.load reads those files at any world size.",
            )
