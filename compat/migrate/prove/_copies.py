"""Find the weights and buffers of which a run's ranks hold different values."""

from collections.abc import Iterator
from typing import NamedTuple

from compat.migrate.prove._folder import RunFolder
from compat.migrate.prove._other_models import pair_other_models
from compat.testing._comparison.differences import differ
from compat.testing._comparison.moments import joined_moments
from compat.testing._snapshots.format import Moment
from compat.testing._verdict import Tolerance


class UnequalCopy(NamedTuple):
    """A weight or a buffer in which two ranks differ after a step, under its native name."""

    step: int
    model: str
    name: str


def steps_to_see_all_optimizers(run: RunFolder, steps: int) -> int:
    """The number of steps after which each optimizer of a run has taken one."""
    numbers = [run.moment(step)[0]["optimizer_number"] for step in range(steps)]
    return numbers.index(max(numbers)) + 1


def unequal_copies(run: RunFolder, native: RunFolder, steps: int, tolerance: Tolerance | None) -> list[UnequalCopy]:
    """The whole tensors in which two ranks of a run differ. That is `native`, or fairscale's run under its names."""
    unequal = []
    for step in range(steps):
        trained = run.moment(step), native.moment(step)
        untrained, _ = pair_other_models(*trained, distance=lambda *_: 0)  # a pair only has to share its names
        for moment, native_moment in (trained, *untrained):
            whole = moment if run is native else joined_moments(moment, native_moment)[0]
            unequal += [UnequalCopy(step, model, name) for model, name in _unequal_in(whole, tolerance)]
    return unequal


def _unequal_in(moment: Moment, tolerance: Tolerance | None) -> Iterator[tuple[str, str]]:
    """The model and the name of each tensor that a rank holds in another way than the first that has it."""
    first_copies: dict[tuple[str, str], object] = {}
    for snapshot in moment:
        for model, weights in snapshot["weights"].items():
            for name, value in (weights | snapshot["buffers"][model]).items():
                if differ(first_copies.setdefault((model, name), value), value, tolerance):
                    yield model, name
