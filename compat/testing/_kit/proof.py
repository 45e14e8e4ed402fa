"""The runs of one `assert_same_training`, and the comparison of each with fairscale's."""

import functools
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from compat.checkpoint.errors import printable
from compat.testing import _oracle
from compat.testing._comparison import evidence
from compat.testing._comparison.differences import differ, tree_differences
from compat.testing._comparison.moments import Divergence, MomentComparison, is_from_early_recording
from compat.testing._comparison.pieces import LayoutUnknown
from compat.testing._comparison.reference import WholeReference
from compat.testing._kit import advice, native_runs, runs
from compat.testing._kit.recordings import RECORD_AGAIN, Recording, pack_files, read_recording, write_recording
from compat.testing._snapshots.format import NO_GRADIENT, Moment, Snapshot, optimizer_states
from compat.testing._usage import FAIRSCALE, SHIMS
from compat.testing._verdict import Tolerance, failure
from compat.testing.ranks import RankError, run_ranks

_T = TypeVar("_T")
_Adviser = Callable[[Divergence, int], list[str]]  # it also gets the steps taken since the run started or resumed


@dataclass(frozen=True)
class Ranks:
    """The options of `run_ranks`."""

    world_size: int
    timeout: float
    backend: str

    def run(self, title: str, work: Callable[[int], _T]) -> list[_T]:
        """Do some work on ranks. `title` names the side in an error."""
        __tracebackhide__ = True
        try:
            return run_ranks(work, self.world_size, timeout=self.timeout, backend=self.backend)
        except RankError as error:
            raise RankError(f"on {title}: {error}") from None


class KitProof:
    """fairscale's run, made now or read from its recording, with which other runs are compared."""

    def __init__(
        self, training: runs.UserTraining, ranks: Ranks, tolerance: Tolerance | None, record: Path | None, scratch: Path
    ) -> None:
        __tracebackhide__ = True
        self._training, self._ranks, self._tolerance, self._scratch = training, ranks, tolerance, scratch
        self._files = scratch / FAIRSCALE
        self._files.mkdir()
        settings = {"world_size": ranks.world_size, "steps": training.steps, "resume_at": training.resume_at}
        settings["save"] = training.save is not None
        self._recording = record if record is not None and os.path.lexists(record) else None
        if self._recording is not None:
            recording = read_recording(self._recording, settings)
            recording.unpack_files(self._files)
            self._reference = _transposed(recording.ranks)
            self._warn_of_early_recording()
        else:
            _oracle.require_fairscale()
            self._reference = self._run_library(FAIRSCALE, FAIRSCALE, self._files, is_resuming=False)
        _require_training(self._reference, tolerance)
        if record is not None and self._recording is None:
            write_recording(Recording(settings, _transposed(self._reference), pack_files(self._files)), record)

    def compare_shims(self) -> None:
        """Compare compat's run from the start, resumed from fairscale's files, and resumed from its own."""
        __tracebackhide__ = True
        shims_files = self._scratch / SHIMS
        shims_files.mkdir()
        moments = self._run_library(SHIMS, SHIMS, shims_files, is_resuming=False)
        self._require_same(SHIMS, 0, moments, MomentComparison(self._tolerance, is_native=False), advice.for_the_shims)
        for whose, folder in (("fairscale's", self._files), ("its own", shims_files)):
            title = f"compat, resumed from {whose} files"
            moments = self._run_library(title, SHIMS, folder, is_resuming=True)
            has_own_load = self._training.load is not None
            comparison = MomentComparison(self._tolerance, is_native=False, first_ranks_buffers_only=has_own_load)
            self._require_same(f"{title},", self._training.resume_at, moments, comparison, advice.for_a_resume)

    def compare_native(self, build: Callable[[], Any], step: Callable[..., Any] | None) -> None:
        """Compare the plain torch run from fairscale's initial weights, and resumed from fairscale's files."""
        __tracebackhide__ = True
        work = functools.partial(native_runs.run, self._training, build, step, self._reference[0])
        title = "plain torch"
        as_built, *moments = _transposed(self._ranks.run(title, functools.partial(work, None)))
        self._require_same(title, 0, moments, MomentComparison(self._tolerance, is_native=True), advice.for_plain_torch)
        self._require_same_constants(build, as_built)
        title = "plain torch, resumed from fairscale's files"
        _, *moments = _transposed(self._ranks.run(title, functools.partial(work, self._files)))
        comparison = MomentComparison(self._tolerance, is_native=True)
        self._require_same(f"{title},", self._training.resume_at, moments, comparison, advice.for_a_native_resume)

    def _run_library(self, title: str, library: str, folder: Path, *, is_resuming: bool) -> list[Moment]:
        """The moments of a run on fairscale or the shims, which saves to `folder` or resumes from it."""
        __tracebackhide__ = True
        by_rank = self._ranks.run(title, functools.partial(runs.run, self._training, library, folder, is_resuming))
        if not (is_resuming or any(has_used_library for _, has_used_library in by_rank)):
            raise AssertionError(
                f"`build` and `step` used nothing of {library}, so the run proves nothing. "
                "Take the classes and functions from the argument of `build`, as in `library.optim.OSS`."
            )
        return _transposed([snapshots for snapshots, _ in by_rank])

    def _require_same(
        self, title: str, first_step: int, moments: list[Moment], comparison: MomentComparison, adviser: _Adviser
    ) -> None:
        """Compare a run that began at `first_step` with fairscale's, and fail at the first moment that differs."""
        __tracebackhide__ = True
        averaging = evidence.Averaging()
        for steps_taken, actual in enumerate(moments):
            expected = self._reference[first_step + steps_taken]
            if steps_taken == 0:
                expected = list(map(_without_traces_of_the_step, expected))
            try:
                divergence = comparison.compare(expected, actual)
            except LayoutUnknown as lacking:
                message = f"{self._recording} is from an earlier compat, and does not say {lacking}. {RECORD_AGAIN}"
                raise ValueError(printable(message)) from None
            if divergence.differences:
                hints = adviser(divergence, steps_taken)
                if self._recording is not None and first_step == 0:
                    hints.append(
                        f"fairscale's run is from {self._recording}. If the test has changed since, record it again."
                    )
                headline = f"{title} first differs from fairscale {_moment_name(first_step, steps_taken)}:"
                raise failure(headline, divergence.lines(), hints)
            averaging.add_step(divergence)
        if first_step == 0 and (objection := averaging.objection()):
            raise failure(f"{title} agrees with fairscale, but that proves nothing.", [], [objection])

    def _require_same_constants(self, build: Callable[[], Any], as_built: Moment) -> None:
        """Compare the constant buffers that `build` computes. The run itself got fairscale's with the weights."""
        __tracebackhide__ = True
        first = WholeReference(self._reference[0], as_built, 0).snapshot()["buffers"]
        last = WholeReference(self._reference[-1], as_built, 0).snapshot()["buffers"]
        built = as_built[0]["buffers"]
        suspects = []
        for model, buffers in first.items():
            for name, value in buffers.items():
                if not differ(value, last[model].get(name)) and differ(value, built[model][name], self._tolerance):
                    suspects.append((model, name))
        if not suspects:
            return
        # A buffer that is drawn at random, or left empty for a load, is like a weight.
        again = self._ranks.run("plain torch", functools.partial(native_runs.build_by_other_chance, build))[0]
        lines: list[str] = []
        for model, name in suspects:
            if not differ(built[model][name], again["buffers"][model][name]):
                lines += tree_differences(first[model][name], built[model][name], f"{model}.{name}", self._tolerance)
        if lines:
            hint = "A checkpoint would overwrite these, but a new run would not. Give them fairscale's values."
            raise failure("plain torch builds other constant buffers than fairscale:", lines, [hint])

    def _warn_of_early_recording(self) -> None:
        last = self._reference[-1]
        states = optimizer_states(last[0]).values()
        gaps = []
        if is_from_early_recording(last) and any(len(state["param_groups"]) > 1 for state in states):
            gaps.append("which parameters each group has")
        if "gradients" not in last[0] and not all(state["state"] for state in states):
            gaps.append("which gradients an optimizer without state used")
        if gaps:
            warnings.warn(
                f"{self._recording} is from an earlier compat, and does not say {', or '.join(gaps)}, so a fault in "
                f"that shows only in the weights. {RECORD_AGAIN}",
                stacklevel=4,
            )


def _transposed(rows: list[list[Snapshot]]) -> list[list[Snapshot]]:
    """The snapshots by moment and then by rank, from those by rank and then by moment, or the other way round."""
    return [list(column) for column in zip(*rows, strict=True)]


def _without_traces_of_the_step(snapshot: Snapshot) -> Snapshot:
    """A snapshot as a run that starts or resumes from it has it: without a result, and without gradients."""
    fresh: Snapshot = {**snapshot, "result": None, "gradients": {}}
    if "members" in snapshot:
        fresh["members"] = {}
        for optimizer, members in snapshot["members"].items():
            fresh["members"][optimizer] = [{**member, "gradient": NO_GRADIENT} for member in members]
    return fresh


def _moment_name(first_step: int, steps_taken: int) -> str:
    if steps_taken:
        return f"after step {first_step + steps_taken - 1}"
    return f"after loading, before step {first_step}" if first_step else "before step 0"


def _require_training(moments: list[Moment], tolerance: Tolerance | None) -> None:
    """Refuse a reference that stands still or ends in NaN, since another such run would agree and prove nothing."""
    __tracebackhide__ = True
    if spoilt := evidence.weights_with_nan(moments[-1]):
        raise failure("fairscale's run ends in NaN, so it proves nothing:", spoilt)
    if not any(evidence.has_trained(moments[0], moment, tolerance) for moment in moments[1:]):
        raise AssertionError(
            "fairscale's run moves no weight by more than the tolerance, so it proves nothing. "
            "See that `step` trains the models that `build` returns, with a learning rate well above `atol`."
        )
