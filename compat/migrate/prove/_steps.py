"""Compare two runs step by step, up to the first difference."""

from dataclasses import dataclass, field, replace

from compat.migrate.prove._folder import START, RunFolder, Side
from compat.migrate.prove._other_models import pair_other_models
from compat.migrate.prove._rounds import Rounds
from compat.migrate.terminal import counted
from compat.testing._comparison.differences import DifferenceKind
from compat.testing._comparison.evidence import Averaging
from compat.testing._comparison.moments import Divergence, MomentComparison
from compat.testing._snapshots.format import Moment
from compat.testing._verdict import Tolerance


@dataclass
class StepFindings:
    """What the comparison of two runs found."""

    steps: int = 0  # how many agree
    step: int | None = None  # the first that differs, or `START`
    divergence: Divergence | None = None  # at that step
    averaging: Averaging = field(default_factory=Averaging)
    rounded: dict[str, None] = field(default_factory=dict)  # the weights in which Adam magnified rounding
    unpaired: dict[str, None] = field(default_factory=dict)  # a name from each untrained model without a counterpart

    def notes(self) -> list[str]:
        notes = []
        if self.rounded:
            notes.append(
                f"Assumed to be rounding, which Adam magnifies where a gradient is about zero: the differences in "
                f"{counted(len(self.rounded), 'weight')}, such as {next(iter(self.rounded))}."
            )
        if self.averaging.is_untested:
            notes.append("All ranks had the same losses. Give each its own data to test how gradients are averaged.")
        return notes


def compare_runs(expected: RunFolder, actual: RunFolder, steps: int, tolerance: Tolerance | None) -> StepFindings:
    """Compare the first steps of a run with those of fairscale's, or with those of an earlier run of its own."""
    return _RunComparison(expected, actual, tolerance).compare(steps)


class _RunComparison:
    """One comparison of two runs. Steps are counted as `expected` took them."""

    def __init__(self, expected: RunFolder, actual: RunFolder, tolerance: Tolerance | None) -> None:
        self._expected, self._actual, self._tolerance = expected, actual, tolerance
        self._is_native = actual.side is Side.NATIVE and expected.side is Side.FAIRSCALE
        self._comparison, self._findings = self._new_comparison(), StepFindings()

    def compare(self, steps: int) -> StepFindings:
        rounds = Rounds(self._expected, self._actual, steps)
        was_ended = steps == self._expected.steps
        reordered_rounds: list[list[int]] = []
        for steps_of_round in rounds:
            if was_ended and any(rounds.is_cut_short(steps_of_round, earlier) for earlier in reordered_rounds):
                break  # each side was ended before the step that the other has taken
            counterparts = self._counterparts(steps_of_round)
            if counterparts != steps_of_round:
                reordered_rounds.append(steps_of_round)
            self._compare_round(steps_of_round, counterparts)
            if self._findings.step is not None:
                break
        return self._findings

    def _compare_round(self, steps: list[int], counterparts: list[int]) -> None:
        """Count the steps of a round that agree with their counterparts, and note the first that does not."""
        for step, counterpart in zip(steps, counterparts, strict=True):
            unsettled: set[str] = set()
            if counterparts != steps:
                unsettled = self._trained_in(steps) - self._trained_in([counterpart])
            if divergence := self._compare_step(step, counterpart, unsettled):
                self._findings.step, self._findings.divergence = step, divergence
                if step == counterpart == 0:
                    self._look_at_the_start()
                return
            self._findings.steps += 1

    def _new_comparison(self) -> MomentComparison:
        return MomentComparison(self._tolerance, is_native=self._is_native)

    def _distance(self, theirs: Moment, ours: Moment) -> int:
        """The number of differences between two moments."""
        return len(self._new_comparison().compare(theirs, ours).differences)

    def _counterparts(self, steps: list[int]) -> list[int]:
        """For each step of a round, the actual run's step of that round that is most like it."""
        counterparts, remaining = [], list(steps)
        for step in steps[:-1]:
            theirs = self._expected.moment(step)
            distances = [self._distance(theirs, self._actual.moment(other)) for other in remaining]
            counterparts.append(remaining.pop(distances.index(min(distances))))
        return counterparts + remaining

    def _trained_in(self, steps: list[int]) -> set[str]:
        """All names of the parameters that some steps of the actual run update."""
        names: set[str] = set()
        for step in steps:
            for snapshot in self._actual.moment(step):
                members = {member["name"] for member in snapshot["members"]["optimizer"]}
                names |= members
                for ties in snapshot.get("ties", {}).values():
                    names.update(name for name, first in ties.items() if first in members)
        return names

    def _compare_step(self, step: int, counterpart: int, unsettled: set[str]) -> Divergence | None:
        """The way in which two steps differ, if they do. The `unsettled` weights are for other steps to compare."""
        theirs = self._expected.moment(step)
        ours = self._actual.moment(counterpart)
        for snapshot, in_its_place in zip(ours, self._actual.moment(step), strict=True):
            snapshot["losses"] = in_its_place["losses"]  # the first step of a round has them all
        divergence = self._comparison.compare(theirs, ours)
        settled = []
        for difference in divergence.differences:
            if difference.kind != DifferenceKind.WEIGHT or difference.name not in unsettled:
                settled.append(difference)
        self._findings.averaging.add_step(divergence)
        self._findings.rounded |= dict.fromkeys(str(difference.name) for difference in divergence.from_rounding)
        divergences = [replace(divergence, differences=settled).without_rounding()]
        pairs, unpaired = pair_other_models(theirs, ours, self._distance)
        self._findings.unpaired |= dict.fromkeys(unpaired)
        divergences += [self._comparison.compare(*pair).without_rounding() for pair in pairs]
        return next((candidate for candidate in divergences if candidate.differences), None)

    def _look_at_the_start(self) -> None:
        """Blame the initial weights, if those differ already. With a closure, nothing else has been computed yet."""
        start = self._new_comparison().compare(self._expected.moment(START), self._actual.moment(START))
        of_weights = (DifferenceKind.WEIGHT, DifferenceKind.LOOSE_WEIGHT)
        if weights := [difference for difference in start.differences if difference.kind in of_weights]:
            self._findings.step, self._findings.divergence = START, replace(start, differences=weights)
