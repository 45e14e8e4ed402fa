"""The state of an optimizer's wrapper, such as AdaScale's averages. A checkpoint has it in `extra`."""

from collections.abc import Mapping
from typing import Any

from compat.checkpoint.contents.checkpoint import Checkpoint, OptimizerState
from compat.checkpoint.live.load.fit import OPTIMIZER, Fit
from compat.checkpoint.live.view import values
from compat.checkpoint.live.view.model import LiveTensor
from compat.checkpoint.live.view.optimizer import LiveOptimizer


def saved_wrapper_state(
    checkpoint: Checkpoint, saved: OptimizerState, live: LiveOptimizer, positions: Mapping[LiveTensor, int], fit: Fit
) -> dict[str, Any]:
    """What the checkpoint has for the live wrapper. `positions` tell where each tensor is among the saved ones."""
    state = {}
    for key in live.wrapper_state:
        candidates = {}  # by the entry of `extra` that has it
        for place, entry in checkpoint.extra.items():
            if isinstance(entry, dict) and key in entry:
                candidates[place] = entry[key]
        if "optimizer" in candidates:  # `save` wrote this one, and any other came with an earlier checkpoint's extra
            candidates = {"optimizer": candidates["optimizer"]}
        if not candidates:
            fit.notices.append(f"The checkpoint has no {key}, so that starts afresh.")
        elif len(candidates) > 1:
            fit.add(OPTIMIZER, f"extra has {key} in {len(candidates)} places; keep only this optimizer's")
        elif not _has_same_groups(saved, live, positions):
            fit.add(OPTIMIZER, f"{key} has a value for each group; build the groups as the saving run did")
        else:
            state[key] = values.loaded(*candidates.values())
    return state


def _has_same_groups(saved: OptimizerState, live: LiveOptimizer, positions: Mapping[LiveTensor, int]) -> bool:
    saved_groups = saved.by_group(range(len(saved.entries)))
    if len(saved_groups) != len(live.groups):
        return False
    for saved_positions, tensors in zip(saved_groups, live.groups, strict=True):
        if not {positions[tensor] for tensor in tensors if tensor in positions} <= set(saved_positions):
            return False
    return True
