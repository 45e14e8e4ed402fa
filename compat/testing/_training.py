"""`assert_same_training`."""

import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from compat.checkpoint.commands.differences import differences
from compat.checkpoint.tensors.compare import Tolerance
from compat.checkpoint.tensors.lazy import InMemory
from compat.internal.containers import apply_to_tensors
from compat.testing import _oracle, _runs
from compat.testing._recordings import Recording, pack_files, read_recording, write_recording
from compat.testing._snapshots import Snapshot
from compat.testing._verdict import failure, tolerance_of
from compat.testing.ranks import RankError, run_ranks

_Ranks = list[list[Snapshot]]

_MAGNIFIED_ROUNDING = (
    "Adam magnifies rounding where a true gradient is zero, as for attention's key bias or a bias before a batch norm. "
    "If only such tensors are named, give Adam eps=1e-3 in this test."
)
_HIDDEN_STATE = (
    "The run without a resume agreed, so some state did not come back. "
    "`build` must return all that has state, and `step` must pick its data by its index."
)


def assert_same_training(
    build: Callable[[Any], Any],
    step: Callable[..., Any],
    *,
    world_size: int = 2,
    steps: int = 4,
    resume_at: int | None = None,
    save: Callable[..., Any] | None = None,
    load: Callable[..., Any] | None = None,
    record: str | os.PathLike[str] | None = None,
    atol: float = 1e-6,
    rtol: float = 1e-5,
    timeout: float = 120,
    backend: str = "gloo",
) -> None:
    """Fail unless compat trains as fairscale does: from the start, resumed from fairscale's files, and from its own.

    On each rank, `build(library)` returns the models and optimizers, and whatever else has a `state_dict`.
    `step(*built, index)` trains one step; what is not a tuple is passed whole. All that state, and what `step`
    returns, is compared after every step. The failure names the first step and the tensors that differ.

    The save comes before step `resume_at`, by default halfway. `save(*built, folder)` and `load(*built, folder)`
    put your own code in its place. If the file `record` exists it stands in for fairscale, and otherwise it is written.
    """
    __tracebackhide__ = True
    tolerance, resume_at = tolerance_of(atol, rtol), steps // 2 if resume_at is None else resume_at
    if not 0 < resume_at < steps:
        raise ValueError(f"a step must come before the save and one after it, but {steps=} and {resume_at=}")
    if (save is None) != (load is None):
        raise ValueError("pass both `save` and `load`, or neither")
    training = _runs.Training(build, step, save, load, steps, resume_at)
    settings = {"world_size": world_size, "steps": steps, "resume_at": resume_at, "save": save is not None}

    def run(title: str, library: str, folder: Path, is_resuming: bool = False) -> _Ranks:
        __tracebackhide__ = True
        folder.mkdir(exist_ok=True)
        work = functools.partial(_runs.run, training, library, folder, is_resuming)
        try:
            return run_ranks(work, world_size, timeout=timeout, backend=backend)
        except RankError as error:
            raise RankError(f"{title}: {error}") from None

    with tempfile.TemporaryDirectory(prefix="compat-training-") as scratch:
        theirs, ours, advice = Path(scratch, "fairscale"), Path(scratch, "compat"), []
        if record is not None and os.path.lexists(record):
            reference = read_recording(Path(record), settings)
            reference.unpack_files(theirs)
            _require_training(reference.ranks, tolerance)
            advice.append(f"fairscale's run is from {record}. If the test has changed since, record it again.")
        else:
            _oracle.require_fairscale()
            reference = Recording(settings, run("on fairscale", "fairscale", theirs), {})
            _require_training(reference.ranks, tolerance)
            if record is not None:
                write_recording(reference._replace(files=pack_files(theirs)), Path(record))

        if any("betas" in group for group in _groups(reference.ranks[0][0])):
            advice.append(_MAGNIFIED_ROUNDING)
        moments = ["before step 0", *(f"after step {index}" for index in range(steps))]
        _require_same("compat", moments, reference.ranks, run("on compat", "compat", ours), tolerance, advice)

        moments = [f"after loading, before step {resume_at}", *moments[resume_at + 1 :]]
        expected = [
            [{**snapshots[resume_at], "result": None}, *snapshots[resume_at + 1 :]] for snapshots in reference.ranks
        ]
        for whose, folder in (("fairscale's", theirs), ("its own", ours)):
            title = f"compat, resumed from {whose} files"
            actual = run(f"on {title}", "compat", folder, is_resuming=True)
            if load is not None:  # most scripts save only rank 0's buffers
                expected, actual = _without_later_buffers(expected), _without_later_buffers(actual)
            _require_same(f"{title},", moments, expected, actual, tolerance, [_HIDDEN_STATE])


def _groups(snapshot: Snapshot) -> list[dict[str, Any]]:
    states = [state for state in snapshot["state"].values() if isinstance(state, dict)]
    return [group for state in states for group in state.get("param_groups", [])]


def _require_training(ranks: _Ranks, tolerance: Tolerance | None) -> None:
    """Two runs that stand still, or that both end in NaN, would agree and prove nothing."""
    __tracebackhide__ = True
    spoilt = [
        f"rank {rank}: {model}.{name}"
        for rank, snapshots in enumerate(ranks)
        for model, weights in snapshots[-1]["weights"].items()
        for name, value in weights.items()
        if hasattr(value, "isnan") and value.isnan().any()
    ]
    if spoilt:
        raise failure("fairscale's run ends in NaN, so it proves nothing:", spoilt)
    ends = (_lazy([snapshots[0]["weights"], snapshots[-1]["weights"]]) for snapshots in ranks)
    if not any(any(differences(first, last, "", tolerance=tolerance)) for first, last in ends):
        raise AssertionError(
            "fairscale's run moves no weight by more than the tolerance, so it proves nothing. "
            "See that `step` trains the models that `build` returns, with a learning rate well above `atol`."
        )


def _require_same(
    title: str, moments: list[str], expected: _Ranks, actual: _Ranks, tolerance: Tolerance | None, advice: Sequence[str]
) -> None:
    __tracebackhide__ = True
    for index, moment in enumerate(moments):
        found = [
            f"rank {rank}: {text}"
            for rank, (theirs, ours) in enumerate(zip(expected, actual, strict=True))
            for text in _snapshot_differences(theirs[index], ours[index], tolerance)
        ]
        if found:
            raise failure(f"{title} first differs from fairscale {moment}:", found, advice)


def _snapshot_differences(expected: Snapshot, actual: Snapshot, tolerance: Tolerance | None) -> Iterator[str]:
    expected, actual = _lazy(expected), _lazy(actual)
    # In the order of cause and effect, since a long list is cut short.
    yield from differences(expected["result"], actual["result"], "result", tolerance=tolerance)
    found = [
        text.removeprefix(".")
        for kind in ("weights", "buffers", "state")
        for text in differences(expected[kind], actual[kind], "", tolerance=tolerance)
    ]
    yield from sorted(found, key=lambda text: ".param_groups." not in text)


def _lazy(tree: Any) -> Any:
    return apply_to_tensors(InMemory.of_tensor, tree)


def _without_later_buffers(ranks: _Ranks) -> _Ranks:
    return [ranks[0], *([{**snapshot, "buffers": {}} for snapshot in snapshots] for snapshots in ranks[1:])]
