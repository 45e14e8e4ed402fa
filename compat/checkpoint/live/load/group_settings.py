"""Which saved settings, such as the learning rate, each group of a live optimizer gets."""

from collections.abc import Mapping
from typing import Any

import torch

from compat.checkpoint.contents.checkpoint import OptimizerState
from compat.checkpoint.layouts.algorithms import DECOUPLED
from compat.checkpoint.live.load.fit import OPTIMIZER, Fit
from compat.checkpoint.live.view import values
from compat.checkpoint.live.view.model import LiveTensor
from compat.checkpoint.live.view.optimizer import LiveOptimizer
from compat.checkpoint.tensors.compare import same_value

KERNEL_CHOICES = ("fused", "foreach", "capturable", "differentiable")  # the saved ones suit the saving machine


def restored_settings(
    saved: OptimizerState, live: LiveOptimizer, positions: Mapping[LiveTensor, int], fit: Fit
) -> list[dict[str, Any]]:
    """The settings for each live group. `positions` tell where each tensor is among the saved parameters."""
    group_at: list[int] = []  # by the position of a saved parameter
    for index, group in enumerate(saved.groups):
        group_at += [index] * group.size
    restored = []
    for index, (tensors, live_settings) in enumerate(zip(live.groups, live.settings, strict=True)):
        # The saved groups from which this one's tensors come, each with the name of the first such tensor.
        sources = {group_at[positions[tensor]]: tensor.name for tensor in reversed(tensors) if tensor in positions}
        if not tensors and len(saved.groups) == len(live.groups):
            sources = {index: ""}
        candidates = [(saved.groups[source].settings, name) for source, name in sorted(sources.items())]
        if odd := [name for other, name in candidates[1:] if not same_value(other, candidates[0][0])]:
            fit.add(
                OPTIMIZER,
                f"group {index} holds {candidates[0][1]} and {odd[0]}, which were saved in groups with different "
                "settings; build the groups as the saving run did",
            )
            candidates = []
        restored.append(_merged(live_settings, values.loaded(candidates[0][0])) if candidates else live_settings)
    return restored


def _merged(live: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    merged = live | {key: _like(live.get(key), value) for key, value in saved.items() if key not in KERNEL_CHOICES}
    if live.get(DECOUPLED):  # dcp holds False where old files did not say
        merged[DECOUPLED] = True
    return merged


def _like(live: Any, saved: Any) -> Any:
    """A saved setting in the form of the live one. Whether it is a tensor is the live optimizer's choice."""
    if isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor | int | float):
        return torch.as_tensor(saved, dtype=live.dtype, device=live.device)
    if isinstance(live, float) and isinstance(saved, torch.Tensor) and saved.numel() == 1:
        return saved.item()
    if isinstance(live, tuple) and isinstance(saved, tuple | list) and len(live) == len(saved):
        return tuple(map(_like, live, saved))
    return saved
