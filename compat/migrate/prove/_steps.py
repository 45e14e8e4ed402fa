"""Compare two runs step by step, up to the first difference."""

import itertools
from dataclasses import dataclass, field, replace

from compat.migrate.prove._folder import START, RunFolder, Side
from compat.migrate.terminal import counted
from compat.testing._comparison.differences import Kind
from compat.testing._comparison.evidence import Averaging
from compat.testing._comparison.moments import Comparison, Divergence
from compat.testing._comparison.names import names_in, renaming
from compat.testing._snapshots.format import Moment, Snapshot
from compat.testing._verdict import Tolerance

_MODEL = "other_model"
# What a rank has of another model that only some ranks hold, such as a moving average on the first.
_ABSENT: Snapshot = {key: {} for key in ("state", "members", "layouts", "ties", "trains")}
_ABSENT |= {"weights": {_MODEL: {}}, "buffers": {_MODEL: {}}, "result": None, "losses": []}


@dataclass
class Findings:
    """What the comparison of two runs found."""

    step: int | None = None  # the first that differs, or `START`
    divergence: Divergence | None = None  # at that step
    averaging: Averaging = field(default_factory=Averaging)
    rounded: dict[str, None] = field(default_factory=dict)  # the weights in which Adam magnified rounding
    unpaired: dict[str, None] = field(default_factory=dict)  # a name from each other model that was not compared

    def notes(self) -> list[str]:
        notes = []
        if self.rounded:
            notes.append(
                f"Assumed to be rounding, which Adam magnifies where a gradient is about zero: the differences in "
                f"{counted(len(self.rounded), 'weight')}, such as {next(iter(self.rounded))}."
            )
        for name in self.unpaired:
            notes.append(f"The untrained model with {name} has no one counterpart, and was not compared.")
        if self.averaging.is_untested:
            notes.append("All ranks had the same losses. Give each its own data to test how gradients are averaged.")
        return notes


def compare_runs(expected: RunFolder, actual: RunFolder, steps: int, tolerance: Tolerance | None) -> Findings:
    """Compare the first steps of a run with those of fairscale's, or with those of an earlier run of its own."""
    is_native = actual.side is Side.NATIVE and expected.side is Side.FAIRSCALE
    comparison, findings = Comparison(tolerance, is_native=is_native), Findings()
    for step in range(steps):
        theirs, ours = expected.moment(step), actual.moment(step)
        divergence = comparison.compare(theirs, ours)
        findings.averaging.add_step(divergence)
        findings.rounded |= dict.fromkeys(str(difference.name) for difference in divergence.from_rounding)
        divergences = [divergence.without_rounding()]
        for pair in _paired_other_models(theirs, ours, findings):
            divergences.append(comparison.compare(*pair).without_rounding())
        findings.divergence = next((each for each in divergences if each.differences), None)
        if findings.divergence is not None:
            findings.step = step
            break
    if findings.step == 0:
        # Only the weights say something here. With a closure, the first forward pass is still to come.
        start = Comparison(tolerance, is_native=is_native).compare(expected.moment(START), actual.moment(START))
        if weights := [each for each in start.differences if each.kind in (Kind.WEIGHT, Kind.LOOSE_WEIGHT)]:
            findings.step, findings.divergence = START, replace(start, differences=weights)
    return findings


def _paired_other_models(expected: Moment, actual: Moment, findings: Findings) -> list[tuple[Moment, Moment]]:
    """Pair the models that the optimizer does not train. Of those with the same names, both sides need as many."""
    theirs, ours = _other_models(expected), _other_models(actual)
    pairs = []
    for model in theirs:
        namesakes = [other for other in theirs if _have_same_names(model, other)]
        counterparts = [other for other in ours if _have_same_names(model, other)]
        if len(namesakes) == len(counterparts):
            position = [other is model for other in namesakes].index(True)
            pairs.append((model, counterparts[position]))
        else:
            findings.unpaired[names_in(model, _MODEL)[0]] = None
    return pairs


def _other_models(moment: Moment) -> list[Moment]:
    by_rank = [snapshot["other_models"] for snapshot in moment]
    return [list(model) for model in itertools.zip_longest(*by_rank, fillvalue=_ABSENT)]


def _have_same_names(expected: Moment, actual: Moment) -> bool:
    names, actual_names = names_in(expected, _MODEL), names_in(actual, _MODEL)
    renamed = set(map(renaming(names, actual_names), names))
    ties = actual[0].get("ties", {}).get(_MODEL, {})  # a flat shard has a tied weight under one name only
    return {ties.get(name, name) for name in renamed} == {ties.get(name, name) for name in actual_names}
