"""Recognise runs whose agreement would prove nothing."""

from collections.abc import Iterator
from typing import Any

import torch

from compat.testing._comparison.differences import differ
from compat.testing._comparison.moments import Divergence
from compat.testing._snapshots.format import (
    SOME_GRADIENT,
    ZERO_GRADIENT,
    Moment,
    OptimizerMember,
    Snapshot,
    optimizer_states,
)
from compat.testing._verdict import Tolerance


def weights_with_nan(moment: Moment) -> list[str]:
    """A line for each weight that holds a NaN. Two such runs would agree whatever they did."""
    lines = []
    for rank, snapshot in enumerate(moment):
        for name, value in _weights(snapshot).items():
            if torch.is_tensor(value) and value.isnan().any():
                lines.append(f"rank {rank}: {name}")
    return lines


def has_trained(earlier: Moment, later: Moment, tolerance: Tolerance | None) -> bool:
    """Whether a weight has moved by more than the tolerance, and the last step had more than weight decay to go by."""
    gradients = {member["gradient"] for member in _members(later)}
    if ZERO_GRADIENT in gradients and SOME_GRADIENT not in gradients:
        return False
    return any(differ(_weights(first), _weights(last), tolerance) for first, last in zip(earlier, later, strict=True))


class Averaging:
    """Notes whether a run shows that the ranks' gradients are averaged. With the same data on all, it cannot."""

    def __init__(self) -> None:
        self._has_same_losses: list[bool] = []
        self._unwrapped: list[str] = []

    def add_step(self, step: Divergence) -> None:
        """Note whether the ranks' losses were the same in a step, and which gradients no wrapper averages any more."""
        losses = [snapshot["losses"] for snapshot in step.actual]
        if len(losses) > 1 and any(losses):
            self._has_same_losses.append(not any(differ(losses[0], others) for others in losses[1:]))
        averaged = {(member["model"], member["name"]) for member in _members(step.expected) if member["is_averaged"]}
        for member in _members(step.actual):
            is_lost = not member["is_averaged"] and (member["model"], member["name"]) in averaged
            if is_lost and member["gradient"] == SOME_GRADIENT:
                self._unwrapped.append(member["name"])

    @property
    def is_untested(self) -> bool:
        """Whether all ranks had the same losses in every step."""
        return bool(self._has_same_losses) and all(self._has_same_losses)

    def objection(self) -> str | None:
        """Why the run proves nothing, if fairscale averaged a gradient and nothing shows that this run does."""
        if not (self.is_untested and self._unwrapped):
            return None
        return (
            f"No DistributedDataParallel or fully_shard averages the gradient of {self._unwrapped[0]}, and that cannot "
            "show, because all ranks have the same data. Wrap the model, or give each rank its own data."
        )


def _weights(snapshot: Snapshot) -> dict[str, Any]:
    """All parameters of a snapshot, the loose ones too, by their paths."""
    weights = {}
    for model, tensors in snapshot["weights"].items():
        weights.update({f"{model}.{name}": value for name, value in tensors.items()})
    for optimizer, state in optimizer_states(snapshot).items():
        weights.update({f"{optimizer}.params.{number}": value for number, value in state["params"].items()})
    return weights


def _members(moment: Moment) -> Iterator[OptimizerMember]:
    for snapshot in moment:
        for members in snapshot.get("members", {}).values():
            yield from members
