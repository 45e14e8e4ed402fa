"""Compare a run with fairscale's, one moment after the other."""

from dataclasses import dataclass, replace

from compat.testing._comparison import alignment, members
from compat.testing._comparison.differences import Difference, DifferenceKind, state_differences
from compat.testing._comparison.gradients import gradient_differences
from compat.testing._comparison.reference import WholeReference
from compat.testing._comparison.rounding import Rounding
from compat.testing._snapshots.format import Moment
from compat.testing._snapshots.plain import without_contents_of_objects
from compat.testing._verdict import Tolerance


@dataclass(frozen=True)
class Divergence:
    """How two runs differ at one moment. Without any `differences`, they agree."""

    expected: Moment  # as they were compared: for plain torch, with whole tensors
    actual: Moment
    differences: list[Difference]
    from_rounding: list[Difference]  # those that Adam can have made from rounding alone
    tolerance: Tolerance | None

    @property
    def kinds(self) -> set[DifferenceKind]:
        return {difference.kind for difference in self.differences}

    def without_rounding(self) -> "Divergence":
        """This divergence without the differences that rounding explains."""
        from_rounding = set(self.from_rounding)
        return replace(
            self, differences=[difference for difference in self.differences if difference not in from_rounding]
        )

    def lines(self) -> list[str]:
        """A line for each difference, under the first rank that has it."""
        lines: dict[str, str] = {}
        for difference in self.differences:
            lines.setdefault(difference.text, f"rank {difference.rank}: {difference.text}")
        return list(lines.values())


class MomentComparison:
    """The comparison of one run with fairscale's. Give it the moments in their order.

    `is_native` says that the run has whole snapshots. With `first_ranks_buffers_only`, which it implies, a buffer that
    differs between fairscale's ranks is compared on the first of them.
    """

    def __init__(self, tolerance: Tolerance | None, *, is_native: bool, first_ranks_buffers_only: bool = False) -> None:
        self._tolerance, self._is_native = tolerance, is_native
        self._first_ranks_buffers_only = first_ranks_buffers_only or is_native
        self._rounding = Rounding()

    def compare(self, expected: Moment, actual: Moment) -> Divergence:
        """Compare the next moment. This raises `LayoutUnknown` if an early recording's pieces cannot be joined."""
        expected, actual = self._aligned(expected, actual)
        differences = list(members.update_differences(expected, actual))
        differences += gradient_differences(expected, actual, self._tolerance)
        for rank, (theirs, ours) in enumerate(zip(expected, actual, strict=True)):
            differences += members.settings_differences(theirs, ours, rank, self._tolerance, is_native=self._is_native)
            differences += state_differences(theirs, ours, rank, self._tolerance)
        differences.sort(key=lambda difference: difference.kind)
        from_rounding = []
        if tolerance := self._tolerance:
            self._rounding.add_step(expected, actual)
            from_rounding = [
                difference
                for difference in differences
                if self._rounding.explains(difference, expected, actual, tolerance)
            ]
        return Divergence(expected, actual, differences, from_rounding, self._tolerance)

    def _aligned(self, expected: Moment, actual: Moment) -> tuple[Moment, Moment]:
        """Two moments in one form, so that they can be compared rank by rank and name by name."""
        if is_from_early_recording(expected):
            actual = without_contents_of_objects(actual)
        if self._is_native:
            expected, actual = joined_moments(expected, actual)
        if self._first_ranks_buffers_only:
            expected, actual = alignment.without_buffers_that_vary(expected, actual)
        return expected, actual


def is_from_early_recording(moment: Moment) -> bool:
    """Whether a moment lacks the members of the optimizers' groups, and the contents of objects."""
    return "members" not in moment[0]


def joined_moments(expected: Moment, native: Moment) -> tuple[Moment, Moment]:
    """A moment of fairscale's and a native one, both with whole tensors under the native names."""
    whole_expected, whole_native = [], []
    for rank in range(max(len(expected), len(native))):
        reference = WholeReference(expected, native, rank)
        theirs, ours = alignment.without_idle_state(reference.snapshot(), reference.native)
        whole_expected.append(theirs)
        whole_native.append(ours)
    return whole_expected, whole_native
