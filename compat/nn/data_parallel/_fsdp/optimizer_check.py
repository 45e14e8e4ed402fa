"""Optimizer state that was cut for another world size.

A wrapper never meets its optimizer, and torch loads state of any size. A step would then fail with a bare error, or in
a fused kernel read past the end of the state. So a hook on all optimizers looks before their first step with new state.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from compat._torch.modules import never_compiled
from compat.nn.data_parallel._fsdp.errors import DoesNotFitError

# torch's names for state that has a value for each element. Other state may have any size.
_ELEMENTWISE = ("exp_avg", "momentum_buffer", "square_avg", "sum", "ax", "prev", "variance")

_checked: WeakIdKeyDictionary = WeakIdKeyDictionary()  # for each optimizer, the id of its state, which a load replaces


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_check_new_state)


@never_compiled
def _check_new_state(optimizer: torch.optim.Optimizer, *_: object) -> None:
    state = getattr(optimizer, "state", None)
    if isinstance(state, Mapping) and _checked.get(optimizer) != id(state):
        for parameter, entry in state.items():
            if hasattr(parameter, "_is_sharded") and isinstance(entry, Mapping):
                _check_entry(parameter, entry)
        _checked[optimizer] = id(state)


def _check_entry(shard: torch.Tensor, entry: Mapping[str, Any]) -> None:
    for key in _ELEMENTWISE:
        value = entry.get(key)
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            continue
        if 1 in (value.dim(), shard.dim()) and value.dim() and value.numel() != shard.numel():
            raise DoesNotFitError(
                f"the optimizer's {key!r} has {value.numel()} elements, and its shard has {shard.numel()}. That state "
                "was saved at another world size, or with another wrapping",
                advice="Resume at the world size that saved it. If every rank's state was saved, "
                "compat.checkpoint.load reads those files at any world size.",
            )
