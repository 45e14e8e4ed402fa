"""Group the steps of two runs into rounds, within which their order is free.

A round is a row of steps of different optimizers with no backward pass between them. All its gradients are there
before its first step, so `first.step(); second.step()` trains as `second.step(); first.step()` does.
"""

from collections.abc import Iterator

from compat.migrate.prove._folder import RunFolder


class Rounds:
    """The rounds in the first steps of two runs, as lists of the steps' indices."""

    def __init__(self, expected: RunFolder, actual: RunFolder, steps: int) -> None:
        self._optimizers: list[tuple[int, int]] = []  # by step, the number of each side's optimizer
        self._rounds: list[list[int]] = []
        for step in range(steps):
            theirs, ours = expected.moment(step), actual.moment(step)
            self._optimizers.append((theirs[0]["optimizer_number"], ours[0]["optimizer_number"]))
            if step == 0 or any(snapshot["losses"] for snapshot in theirs + ours) or self._repeats_an_optimizer(step):
                self._rounds.append([])
            self._rounds[-1].append(step)

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self._rounds)

    def is_cut_short(self, steps: list[int], earlier: list[int]) -> bool:
        """Whether a round is the last, and is only the beginning of one like an earlier round."""
        if steps != self._rounds[-1] or len(steps) >= len(earlier):
            return False
        return all(self._optimizers[now] == self._optimizers[then] for now, then in zip(steps, earlier, strict=False))

    def _repeats_an_optimizer(self, step: int) -> bool:
        theirs, ours = self._optimizers[step]
        in_this_round = [self._optimizers[earlier] for earlier in self._rounds[-1]]
        return any(theirs == their_other or ours == our_other for their_other, our_other in in_this_round)
