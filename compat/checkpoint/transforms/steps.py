"""The type of an optimizer's step counts. torch's optimizers keep tensors, and many others keep ints."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from compat.checkpoint.contents.checkpoint import Checkpoint, OptimizerState, step_of
from compat.checkpoint.tensors.dtypes import FLOAT32
from compat.checkpoint.tensors.lazy import InMemory, LazyTensor


def are_ints(optimizer: OptimizerState | None) -> bool:
    """Whether an optimizer has step counts, and all of them are Python's ints."""
    counts = [entry["step"] for entry in optimizer.entries if "step" in entry] if optimizer else []
    return bool(counts) and all(type(count) is int for count in counts)


def as_tensors(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with each step as torch keeps it: a float32 tensor without dimensions."""

    def tensor(step: Any) -> Any:
        is_ready = isinstance(step, LazyTensor) and step.dtype == FLOAT32 and not step.shape
        if is_ready or (count := step_of({"step": step})) is None:
            return step
        rounded = InMemory.of_array(np.array(count, np.float32))
        if rounded.item() != count:
            checkpoint.findings.notice(f"The step count {count} is rounded to float32, in which torch keeps it.")
        return rounded

    return _with_steps(checkpoint, tensor)


def as_ints(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with each whole step count as an int."""

    def whole_number(step: Any) -> Any:
        count = step_of({"step": step})
        return int(count) if count is not None and float(count).is_integer() else step

    return _with_steps(checkpoint, whole_number)


def for_dcp(checkpoint: Checkpoint) -> Checkpoint:
    """Ints stay, because `dcp.load` can put one where a tensor is, and cannot do the reverse."""
    return checkpoint if are_ints(checkpoint.optimizer) else as_tensors(checkpoint)


def _with_steps(checkpoint: Checkpoint, convert: Callable[[Any], Any]) -> Checkpoint:
    optimizer = checkpoint.optimizer
    if optimizer is None:
        return checkpoint
    entries = [entry | {"step": convert(entry["step"])} if "step" in entry else entry for entry in optimizer.entries]
    return replace(checkpoint, optimizer=replace(optimizer, entries=entries))
