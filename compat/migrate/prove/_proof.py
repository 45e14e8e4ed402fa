"""The runs of one proof, and the verdict on them."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from compat.migrate.prove import _recording
from compat.migrate.prove._copies import steps_to_see_all_optimizers, unequal_copies
from compat.migrate.prove._folder import START, RunFolder, Side
from compat.migrate.prove._soundness import FRESH_FOLDER, require_all_optimizers, require_training, steps_of_sound_run
from compat.migrate.prove._steps import StepFindings, compare_runs
from compat.migrate.prove._verdict import NothingProved, ProofOutcome, ProofVerdict
from compat.migrate.terminal import counted, say
from compat.testing._comparison import advice
from compat.testing._verdict import shortened, tolerance_of

_SAME_START = (
    "Both sides need the same names, and the same weights to start from: build the layers in the same order with the "
    "same initialisation, or load one checkpoint on both."
)
_UNSEEDED = (
    "`prove` seeds torch, NumPy and random when a process starts. Look for a seed from the clock or the system, a "
    "generator without a seed, or a kernel that torch.use_deterministic_algorithms(True) would refuse."
)


class CommandProof:
    """One proof. `launch` fills a run's folder, and returns the exit status of the program if that ended by itself."""

    def __init__(
        self,
        launch: Callable[[RunFolder], int | None],
        scratch: Path,
        *,
        is_native: bool,
        steps: int,
        record: Path | None,
        atol: float,
        rtol: float,
    ) -> None:
        self._launch, self._scratch, self._steps, self._record = launch, scratch, steps, record
        self._side = Side.NATIVE if is_native else Side.SHIMS
        self._tolerance = tolerance_of(atol, rtol)
        self._is_recorded = record is not None and os.path.lexists(record)

    def verdict(self) -> ProofVerdict:
        """Make the runs, judge them, and write the recording if one is wanted."""
        try:
            reference, steps = self._reference()
            require_training(reference, steps, self._tolerance)
            require_all_optimizers(reference, steps)
            try:
                verdict = self._judge(reference, steps)
            except NothingProved as refusal:  # of the second run. The first is still worth keeping
                verdict = refusal.verdict
            if (
                self._record is not None
                and not self._is_recorded
                and verdict.outcome is not ProofOutcome.NOT_REPEATABLE
            ):
                _recording.write_recording(reference, steps, self._record)
                verdict.notes.append(f"fairscale's run is now in {self._record}.")
        except NothingProved as refusal:
            return refusal.verdict
        return verdict

    def _reference(self) -> tuple[RunFolder, int]:
        """fairscale's run, made now or read from its recording, and the number of its steps."""
        if self._record is not None and self._is_recorded:
            return _recording.read_recording(self._record, self._scratch / "first", self._steps)
        if self._record is not None:
            _recording.require_writable(self._record)
        return self._run("first", Side.FAIRSCALE, self._steps)

    def _run(self, name: str, side: Side, steps: int, *, is_seeded: bool = True) -> tuple[RunFolder, int]:
        """A run, and the number of steps that it took."""
        run = RunFolder.create(self._scratch / name, side, steps, is_seeded=is_seeded)
        return run, steps_of_sound_run(run, self._launch(run))

    def _judge(self, reference: RunFolder, steps: int) -> ProofVerdict:
        """Make the second run, and compare it with fairscale's."""
        second, second_steps = self._run("second", self._side, self._steps)
        if self._side is Side.SHIMS and second.world_size != reference.world_size:
            raise NothingProved(
                f"fairscale ran on {counted(reference.world_size, 'rank')}, and compat on {second.world_size}"
            )
        common_steps = min(steps, second_steps)
        findings = compare_runs(reference, second, common_steps, self._tolerance)
        if findings.step is not None:
            verdict = self._difference(findings)
            steps_to_repeat = verdict.steps
        elif second_steps != steps:
            message = f"{self._side.value} took {counted(second_steps, 'step')}, and fairscale {steps}."
            verdict = ProofVerdict(ProofOutcome.DIFFERENT, message, steps=common_steps, step=common_steps)
            steps_to_repeat = common_steps + 1
        else:
            self._require_full_agreement(findings, second, steps)
            return self._agreement(findings, second, steps)
        if self._is_recorded:
            verdict.advice.append(f"fairscale's run is from {self._record}. If the program has changed, record anew.")
        return self._unless_repeatable(second if self._is_recorded else reference, steps_to_repeat) or verdict

    def _require_full_agreement(self, findings: StepFindings, second: RunFolder, steps: int) -> None:
        """Refuse runs that agree in all that was compared, if that leaves out a part of the training."""
        if objection := findings.averaging.objection():
            raise NothingProved(f"{self._side.value} agrees with fairscale, but might not on other data", objection)
        if findings.unpaired:
            raise NothingProved(
                f"fairscale's run has a model that no optimizer trains, and {self._side.value} has none like it",
                "Keep a moving average or a teacher on both sides, as a module with the same names. If the program "
                "does not need the model, delete it before the first step.",
                details=[f"the model with {name}" for name in findings.unpaired],
            )
        require_all_optimizers(second, steps)
        if self._side is Side.NATIVE and second.world_size > 1:
            self._require_copies_without_seeds(second, steps_to_see_all_optimizers(second, steps))

    def _require_copies_without_seeds(self, seeded: RunFolder, steps: int) -> None:
        """Refuse native ranks that hold the same weights only thanks to `prove`, where fairscale's do so anyway."""
        say(sys.stderr, ["prove: the runs agree. One more, without prove's seeds, shows whether the ranks start alike"])
        unseeded, steps = self._run("unseeded", Side.NATIVE, steps, is_seeded=False)
        meant_to_differ = unequal_copies(seeded, seeded, steps, self._tolerance)
        unequal = unequal_copies(unseeded, unseeded, steps, self._tolerance)
        if set(unequal) - set(meant_to_differ) and not self._is_recorded:
            reference, reference_steps = self._run("unseeded first", Side.FAIRSCALE, steps, is_seeded=False)
            meant_to_differ += unequal_copies(reference, unseeded, min(steps, reference_steps), self._tolerance)
        if names := [f"{copy.model}.{copy.name}" for copy in unequal if copy not in meant_to_differ]:
            raise NothingProved(
                "the ranks on plain torch hold the same weights only because `prove` seeds them alike",
                "Send the first rank's weights and buffers to the others, as DistributedDataParallel does and "
                "fully_shard does not, or seed the program.",
                details=shortened(
                    [f"without those seeds, the ranks differ in {name}" for name in dict.fromkeys(names)]
                ),
            )

    def _agreement(self, findings: StepFindings, second: RunFolder, steps: int) -> ProofVerdict:
        notes = findings.notes()
        if steps < self._steps:
            notes.append(f"The program ended after {counted(steps, 'step')}.")
        extent = f"{counted(findings.steps, 'step')} on {counted(second.world_size, 'rank')}"
        message = (
            f"{self._side.value} trains as fairscale does: weights, optimizer state and settings agree in {extent}."
        )
        return ProofVerdict(ProofOutcome.SAME, message, steps=findings.steps, notes=notes)

    def _difference(self, findings: StepFindings) -> ProofVerdict:
        assert findings.divergence is not None
        verdict = _verdict_on(findings, ProofOutcome.DIFFERENT, f"{self._side.value} first differs from fairscale")
        if findings.step == START:
            verdict.advice = [_SAME_START] if self._side is Side.NATIVE else []
        elif self._side is Side.NATIVE:
            verdict.advice = advice.for_plain_torch(findings.divergence)
        else:
            verdict.advice = advice.for_the_shims(findings.divergence)
        return verdict

    def _unless_repeatable(self, earlier: RunFolder, steps: int) -> ProofVerdict | None:
        """Run one side again, and give the verdict if it does not even agree with itself."""
        say(sys.stderr, ["prove: the runs differ, so one is repeated, to see whether the program is repeatable"])
        again, steps_again = self._run("again", earlier.side, steps)
        headline = "The program is not repeatable: two runs of the same command differ"
        earlier_steps = min(earlier.steps_of(0), steps)
        if (again.world_size, steps_again) != (earlier.world_size, earlier_steps):
            verdict = ProofVerdict(ProofOutcome.NOT_REPEATABLE, f"{headline} in their numbers of ranks or steps.")
        else:
            findings = compare_runs(earlier, again, steps_again, self._tolerance)
            if findings.step is None:
                return None
            verdict = _verdict_on(findings, ProofOutcome.NOT_REPEATABLE, headline)
        verdict.advice = [_UNSEEDED, FRESH_FOLDER]
        return verdict


def _verdict_on(findings: StepFindings, outcome: ProofOutcome, headline: str) -> ProofVerdict:
    """The verdict on runs that differ. The headline is completed by the moment."""
    assert findings.step is not None and findings.divergence is not None
    step = max(findings.step, 0)
    moment = "before step 0" if findings.step == START else f"after step {step}"
    names = [difference.name for difference in findings.divergence.differences if difference.name is not None]
    lines = shortened(findings.divergence.lines())
    return ProofVerdict(outcome, f"{headline} {moment}:", step + 1, step, next(iter(names), None), lines)
