"""Tell the rounding that Adam magnifies from a fault.

Adam divides a gradient by its own size. Where the true gradient is zero, as for the keys' bias in attention, what is
left is rounding, and another order of additions moves the weight by as much as the learning rate.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from compat.checkpoint.layouts.names import parent
from compat.testing._comparison.differences import Difference, DifferenceKind
from compat.testing._snapshots.format import Moment, Snapshot, optimizer_states, state_key
from compat.testing._verdict import Tolerance

_ROUNDING = 1e-6  # of a float32 gradient, as a share of the largest gradient in its layer


class _AdamState(NamedTuple):
    """What Adam knows of one weight on one rank."""

    rank: int
    model: str
    name: str
    size: torch.Tensor  # of each value's gradient, as Adam estimates it
    rate: float
    eps: float

    @property
    def key(self) -> tuple[int, str, str]:
        return self.rank, self.model, self.name


class Rounding:
    """Adds up, step by step, how far the rounding of its gradient can have moved each value of each weight."""

    def __init__(self) -> None:
        # By name and shape, and then by rank. Not by model, since a moving average takes the rounding over.
        self._reach: dict[tuple[str, torch.Size], dict[int, torch.Tensor]] = {}

    def add_step(self, expected: Moment, actual: Moment) -> None:
        """Account for one step. A value's gradient counts with the larger of the two sides' sizes."""
        actual_sizes = {state.key: state.size for state in _adam_states(actual)}
        states = list(_adam_states(expected))
        largest: dict[tuple[str, str], float] = {}
        for state in states:
            layer = state.model, parent(state.name)
            largest[layer] = max(largest.get(layer, 0), state.size.max().item())
        for state in states:
            actual_size = actual_sizes.get(state.key)
            if actual_size is None or actual_size.shape != state.size.shape:
                continue
            size = torch.maximum(state.size, actual_size)
            share = (_ROUNDING * largest[state.model, parent(state.name)] / (size + state.eps)).clamp(max=2)
            by_rank = self._reach.setdefault((state.name, size.shape), {})
            by_rank[state.rank] = by_rank.get(state.rank, 0) + state.rate * share.where(size > 0, 0)

    def explains(self, difference: Difference, expected: Moment, actual: Moment, tolerance: Tolerance) -> bool:
        """Whether a difference is in a weight, and within the reach of rounding in all its values."""
        if difference.kind != DifferenceKind.WEIGHT or difference.name is None:
            return False
        theirs = expected[difference.rank]["weights"].get(difference.part, {}).get(difference.name)
        ours = actual[difference.rank]["weights"].get(difference.part, {}).get(difference.name)
        if not (torch.is_tensor(theirs) and torch.is_tensor(ours) and theirs.dtype == ours.dtype):
            return False
        by_rank = self._reach.get((difference.name, theirs.shape))
        if not by_rank or theirs.shape != ours.shape:
            return False
        reach = by_rank.get(difference.rank, next(iter(by_rank.values())))  # OSS keeps the state on one rank
        return bool(((ours - theirs).abs() <= tolerance.atol + tolerance.rtol * theirs.abs() + reach).all())


def _adam_states(moment: Moment) -> Iterator[_AdamState]:
    for rank, snapshot in enumerate(moment):
        for optimizer in optimizer_states(snapshot):
            yield from _states_of_optimizer(snapshot, optimizer, rank)


def _states_of_optimizer(snapshot: Snapshot, optimizer: str, rank: int) -> Iterator[_AdamState]:
    """The state of each model's weight that an optimizer has stepped on a rank, if it is a kind of Adam."""
    entries, groups = _entries_by_place(snapshot, optimizer), snapshot["state"][optimizer]["param_groups"]
    for member in snapshot.get("members", {}).get(optimizer, []):
        entry, group = entries.get((member["model"], member["name"]), {}), groups[member["group"]]
        squares = entry.get("exp_avg_sq")
        is_adam = torch.is_tensor(squares) and "step" in entry and {"lr", "betas", "eps"} <= group.keys()
        if is_adam and member["model"] is not None and squares.numel() and entry["step"] > 0:
            bias_correction = 1 - float(group["betas"][1]) ** float(entry["step"])
            size = (squares.float() / bias_correction).sqrt()
            yield _AdamState(rank, member["model"], member["name"], size, float(group["lr"]), group["eps"])


def _entries_by_place(snapshot: Snapshot, optimizer: str) -> dict[tuple[Any, ...], Any]:
    """An optimizer's state by the model and the name of each parameter."""
    entries = snapshot["state"][optimizer]["state"]
    if "owners" in snapshot:
        return {tuple(place): entries[key] for key, place in snapshot["owners"][optimizer].items()}
    places = [(member["model"], member["name"]) for member in snapshot.get("members", {}).get(optimizer, [])]
    return {place: entries.get(state_key(*place, len(snapshot["weights"])), {}) for place in places}
