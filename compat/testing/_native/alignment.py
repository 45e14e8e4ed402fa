"""Leave out of two whole snapshots what may differ between fairscale and plain torch without changing the training."""

from typing import Any

import torch

from compat.testing._snapshots import Snapshot, is_idle

_KERNEL_CHOICES = ("capturable", "differentiable", "foreach", "fused")


def aligned(expected: Snapshot, actual: Snapshot) -> tuple[Snapshot, Snapshot]:
    """The two snapshots with only those optimizer settings and states that must agree."""
    theirs, ours = dict(expected["state"]), dict(actual["state"])
    for name in actual["trains"]:
        theirs[name], ours[name] = dict(theirs[name]), dict(ours[name])
        _align_groups(theirs[name], ours[name])
        _empty_idle_state(theirs[name], ours[name])
    return {**expected, "state": theirs}, {**actual, "state": ours}


def _align_groups(theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    """Keep the settings that both sides have, since torch adds some with each release."""
    keys = _setting_names(theirs) & _setting_names(ours)
    for optimizer in (theirs, ours):
        optimizer["param_groups"] = [
            {key: value for key, value in group.items() if key in keys} for group in optimizer["param_groups"]
        ]
    # Groups may be cut or ordered in another way. A parameter in the wrong one shows in its weights.
    if _distinct_groups(theirs) == _distinct_groups(ours):
        ours["param_groups"] = theirs["param_groups"]


def _setting_names(optimizer: dict[str, Any]) -> set[str]:
    return {key for group in optimizer["param_groups"] for key in group if key not in _KERNEL_CHOICES}


def _distinct_groups(optimizer: dict[str, Any]) -> set[str]:
    exact = ({k: v.tolist() if torch.is_tensor(v) else v for k, v in g.items()} for g in optimizer["param_groups"])
    return {repr(sorted(group.items())) for group in exact}


def _empty_idle_state(theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    """Empty the state of unused parameters. A flat shard gives them zeros and counts their steps, unlike torch."""
    idle = {
        key
        for key, entry in theirs["state"].items()
        if is_idle(entry) and (key not in ours["state"] or is_idle(ours["state"][key]))
    }
    for optimizer in (theirs, ours):
        optimizer["state"] = optimizer["state"] | {key: {} for key in idle}
