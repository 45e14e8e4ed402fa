"""Compare the gradients of a step, relative to their own size.

A warm-up keeps even a very wrong gradient within the tolerance of the weights, and plain SGD has no state to show it.
"""

import math
from collections.abc import Iterator

import torch

from compat.testing._comparison.differences import Difference, DifferenceKind
from compat.testing._snapshots.format import Moment
from compat.testing._verdict import Tolerance

_MARGIN = 100  # a gradient is a long sum whose terms cancel, so it gathers more rounding than a weight does


def gradient_differences(expected: Moment, actual: Moment, tolerance: Tolerance | None) -> Iterator[Difference]:
    """The gradients that both sides have on a rank, and that are too far apart.

    Each may also be off by the rounding of the step's largest one, since a true gradient of zero is all rounding.
    """
    share = 0.0 if tolerance is None else tolerance.atol + tolerance.rtol
    largest = max((_norm(gradient) for *_, gradient in _gradients(expected)), default=0.0)
    for rank, part, name, theirs in _gradients(expected):
        ours = actual[rank]["gradients"].get(part, {}).get(name)
        if ours is None or ours.shape != theirs.shape:
            continue  # a sharded optimizer has it on another rank, or the weights differ too
        size, gap = _norm(theirs), _norm(_widened(ours) - _widened(theirs))
        if math.isfinite(size) and not gap <= share * (_MARGIN * size + largest):
            text = f"the gradient of {part}.{name} differs by {gap:.3g}, and its norm on fairscale is {size:.3g}"
            yield Difference(DifferenceKind.GRADIENT, rank, part, name, text)


def _gradients(moment: Moment) -> Iterator[tuple[int, str, str, torch.Tensor]]:
    """Each gradient of a moment, behind its rank, its part and its name."""
    for rank, snapshot in enumerate(moment):
        for part, gradients in snapshot.get("gradients", {}).items():
            for name, gradient in gradients.items():
                if gradient is not None:
                    yield rank, part, name, gradient


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


def _norm(tensor: torch.Tensor) -> float:
    return torch.linalg.vector_norm(_widened(tensor)).item()
