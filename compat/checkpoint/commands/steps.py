"""The training step at which a checkpoint was saved, for a list of a run."""

from collections.abc import Iterator
from typing import Any

from compat.checkpoint.contents.checkpoint import Checkpoint, step_of
from compat.checkpoint.policy import assumptions

_DEEPEST = 3  # fairseq's optimizer_history[-1]["num_updates"]


def recorded_step(checkpoint: Checkpoint) -> int | None:
    """The counter that a script saved beside the weights. The outermost counts."""
    level: list[Any] = [checkpoint.extra]
    for _ in range(_DEEPEST):
        for key in assumptions.STEP_KEYS:
            for value in level:
                if isinstance(value, dict) and (step := _count(step_of({"step": value.get(key)}))) is not None:
                    return step
        level = [child for value in level for child in _children(value)]
    return None


def optimizer_step(checkpoint: Checkpoint) -> int | None:
    """The first step count in the optimizer state."""
    entries = [] if checkpoint.optimizer is None else checkpoint.optimizer.entries
    return _count(next(filter(None, map(step_of, entries)), None))


def _count(value: object) -> int | None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return int(value) if 0 <= value < 2**63 else None


def _children(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from (child for key, child in value.items() if not assumptions.NOT_PROGRESS.search(str(key)))
    elif isinstance(value, list):
        yield from value[-1:]  # of a history
