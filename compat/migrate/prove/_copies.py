"""Find the weights of which a run's ranks hold different values."""

from compat.migrate.prove._folder import RunFolder
from compat.testing._comparison.differences import differ
from compat.testing._comparison.moments import joined_moments
from compat.testing._verdict import Tolerance

Weight = tuple[int, str, str]  # the step after which it is seen, its model and its native name


def steps_to_see_all_optimizers(run: RunFolder, steps: int) -> int:
    """The number of steps after which each optimizer of a run has taken one."""
    numbers = [run.moment(step)[0]["optimizer_number"] for step in range(steps)]
    return numbers.index(max(numbers)) + 1


def unequal_copies(run: RunFolder, native: RunFolder, steps: int, tolerance: Tolerance | None) -> list[Weight]:
    """The whole weights in which two ranks of a run differ. That is `native`, or fairscale's run under its names."""
    unequal: dict[Weight, None] = {}
    for step in range(steps):
        moment = run.moment(step)
        if run is not native:
            moment, _ = joined_moments(moment, native.moment(step))
        first_copies: dict[Weight, object] = {}
        for snapshot in moment:
            for model, weights in snapshot["weights"].items():
                for name, value in weights.items():
                    if differ(first_copies.setdefault((step, model, name), value), value, tolerance):
                        unequal[step, model, name] = None
    return list(unequal)
