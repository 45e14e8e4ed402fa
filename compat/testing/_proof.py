"""The runs of one `assert_same_training`, and the comparison of each with fairscale's."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compat.checkpoint.errors import printable
from compat.checkpoint.tensors.compare import Tolerance
from compat.testing import _advice, _oracle, _runs
from compat.testing._advice import Divergence
from compat.testing._comparison import Difference, snapshot_differences, tree_differences
from compat.testing._native import runs as native_runs
from compat.testing._native.alignment import aligned
from compat.testing._native.pieces import LayoutUnknown
from compat.testing._native.reference import WholeReference
from compat.testing._recordings import RECORD_AGAIN, Recording, pack_files, read_recording, write_recording
from compat.testing._snapshots import Snapshot
from compat.testing._verdict import failure
from compat.testing.ranks import RankError, run_ranks

_Run = list[list[Snapshot]]  # by rank, and then by moment
_Moment = tuple[list[Snapshot], list[Snapshot]]  # what each rank should hold, and what it holds
_Adviser = Callable[[Divergence], list[str]]


@dataclass(frozen=True)
class Ranks:
    """The options of `run_ranks`."""

    world_size: int
    timeout: float
    backend: str

    def run(self, title: str, work: Callable[[int], list[Snapshot]]) -> _Run:
        __tracebackhide__ = True
        try:
            return run_ranks(work, self.world_size, timeout=self.timeout, backend=self.backend)
        except RankError as error:
            raise RankError(f"on {title}: {error}") from None


class Proof:
    """fairscale's run, made now or read from its recording, with which other runs are compared."""

    def __init__(
        self, training: _runs.Training, ranks: Ranks, tolerance: Tolerance | None, record: Path | None, scratch: Path
    ) -> None:
        __tracebackhide__ = True
        self._training, self._ranks, self._tolerance, self._scratch = training, ranks, tolerance, scratch
        self._files = scratch / "fairscale"
        self._files.mkdir()
        settings = {"world_size": ranks.world_size, "steps": training.steps, "resume_at": training.resume_at}
        settings["save"] = training.save is not None
        self._recording = record if record is not None and os.path.lexists(record) else None
        if self._recording is not None:
            recording = read_recording(self._recording, settings)
            recording.unpack_files(self._files)
            self._reference = recording.ranks
        else:
            _oracle.require_fairscale()
            self._reference = self._run_library("fairscale", "fairscale", self._files, is_resuming=False)
        _require_training(self._reference, tolerance)
        if record is not None and self._recording is None:
            write_recording(Recording(settings, self._reference, pack_files(self._files)), record)

    def compare_shims(self) -> None:
        """Compare compat's run from the start, resumed from fairscale's files, and resumed from its own."""
        __tracebackhide__ = True
        own_files = self._scratch / "compat"
        own_files.mkdir()
        actual = self._run_library("compat", "compat", own_files, is_resuming=False)
        self._require_same("compat", 0, _moments(self._reference, actual), _advice.for_the_shims)
        for whose, folder in (("fairscale's", self._files), ("its own", own_files)):
            title = f"compat, resumed from {whose} files"
            moments = _moments(self._resumed_reference(), self._run_library(title, "compat", folder, is_resuming=True))
            if self._training.load is not None:
                moments = map(_without_later_ranks_own_buffers, moments)
            self._require_same(f"{title},", self._training.resume_at, moments, _advice.for_a_resume)

    def compare_native(self, build: Callable[[], Any], step: Callable[..., Any] | None) -> None:
        """Compare the plain torch run from fairscale's initial weights, and resumed from fairscale's files."""
        __tracebackhide__ = True
        start = [snapshots[0] for snapshots in self._reference]
        work = functools.partial(native_runs.run, self._training, build, step, start)
        title = "plain torch"
        actual = self._ranks.run(title, functools.partial(work, None))
        self._require_same(title, 0, self._whole_moments(self._reference, actual), _advice.for_plain_torch)
        title = "plain torch, resumed from fairscale's files"
        actual = self._ranks.run(title, functools.partial(work, self._files))
        moments = self._whole_moments(self._resumed_reference(), actual)
        self._require_same(f"{title},", self._training.resume_at, moments, _advice.for_a_native_resume)

    def _run_library(self, title: str, library: str, folder: Path, *, is_resuming: bool) -> _Run:
        __tracebackhide__ = True
        return self._ranks.run(title, functools.partial(_runs.run, self._training, library, folder, is_resuming))

    def _resumed_reference(self) -> _Run:
        first = self._training.resume_at
        return [[{**snapshots[first], "result": None}, *snapshots[first + 1 :]] for snapshots in self._reference]

    def _whole_moments(self, reference: _Run, native: _Run) -> Iterator[_Moment]:
        __tracebackhide__ = True
        for theirs, ours in _moments(reference, native):
            try:
                pairs = [aligned(WholeReference(theirs, own, rank).snapshot(), own) for rank, own in enumerate(ours)]
            except LayoutUnknown as lacking:
                message = f"{self._recording} is from an earlier compat, and does not say {lacking}. {RECORD_AGAIN}"
                raise ValueError(printable(message)) from None
            yield _without_later_ranks_own_buffers(([pair[0] for pair in pairs], [pair[1] for pair in pairs]))

    def _require_same(self, title: str, first_step: int, moments: Iterable[_Moment], adviser: _Adviser) -> None:
        __tracebackhide__ = True
        for steps_taken, (expected, actual) in enumerate(moments):
            found = [snapshot_differences(*pair, self._tolerance) for pair in zip(expected, actual, strict=True)]
            if any(found):
                advice = adviser(Divergence(steps_taken, expected, actual, found, self._tolerance))
                if self._recording is not None and first_step == 0:
                    advice.append(
                        f"fairscale's run is from {self._recording}. If the test has changed since, record it again."
                    )
                headline = f"{title} first differs from fairscale {_moment_name(first_step, steps_taken)}:"
                raise failure(headline, _lines(found), advice)


def _moments(expected: _Run, actual: _Run) -> Iterator[_Moment]:
    for index in range(len(expected[0])):
        yield [snapshots[index] for snapshots in expected], [snapshots[index] for snapshots in actual]


def _without_later_ranks_own_buffers(moment: _Moment) -> _Moment:
    """The moment without the buffers in which a rank of fairscale's differs from the first, as batch norms do.

    Most checkpoints hold only the first rank's, and wrappers differ in whether they send those to the others.
    """
    first = moment[0][0]["buffers"]
    expected, actual = [], []
    for theirs, ours in zip(*moment, strict=True):
        own = {
            (model, name)
            for model, buffers in theirs["buffers"].items()
            for name, value in buffers.items()
            if any(tree_differences(first[model].get(name), value, "", None))
        }
        expected.append(_without_buffers(theirs, own))
        actual.append(_without_buffers(ours, own))
    return expected, actual


def _without_buffers(snapshot: Snapshot, left_out: set[tuple[str, str]]) -> Snapshot:
    buffers = {
        model: {name: value for name, value in own.items() if (model, name) not in left_out}
        for model, own in snapshot["buffers"].items()
    }
    return {**snapshot, "buffers": buffers}


def _moment_name(first_step: int, steps_taken: int) -> str:
    if steps_taken:
        return f"after step {first_step + steps_taken - 1}"
    return f"after loading, before step {first_step}" if first_step else "before step 0"


def _lines(found: list[list[Difference]]) -> list[str]:
    """A line for each difference, under the first rank that has it."""
    lines: dict[str, str] = {}
    for rank, own in enumerate(found):
        for difference in own:
            lines.setdefault(difference.text, f"rank {rank}: {difference.text}")
    return list(lines.values())


def _require_training(run: _Run, tolerance: Tolerance | None) -> None:
    """Refuse a reference that stands still or ends in NaN, since another such run would agree and prove nothing."""
    __tracebackhide__ = True
    spoilt = [
        f"rank {rank}: {model}.{name}"
        for rank, snapshots in enumerate(run)
        for model, weights in snapshots[-1]["weights"].items()
        for name, value in weights.items()
        if hasattr(value, "isnan") and value.isnan().any()
    ]
    if spoilt:
        raise failure("fairscale's run ends in NaN, so it proves nothing:", spoilt)
    if not any(any(tree_differences(own[0]["weights"], own[-1]["weights"], "", tolerance)) for own in run):
        raise AssertionError(
            "fairscale's run moves no weight by more than the tolerance, so it proves nothing. "
            "See that `step` trains the models that `build` returns, with a learning rate well above `atol`."
        )
