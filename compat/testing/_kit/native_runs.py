"""One rank's part in a run of the user's plain torch code."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from compat._torch.fsdp1 import is_fsdp1
from compat.checkpoint import CheckpointError
from compat.testing._comparison.pieces import LayoutUnknown
from compat.testing._comparison.reference import WholeReference
from compat.testing._kit import runs
from compat.testing._kit.parts import find_parts, modules_in
from compat.testing._kit.resuming import Resumption
from compat.testing._kit.starting import load_initial_weights
from compat.testing._snapshots.format import Moment, Snapshot
from compat.testing._snapshots.kinds import models_in
from compat.testing._snapshots.step_log import StepLog, averaged_parameters
from compat.testing._snapshots.whole import reshard, take_whole_snapshot


def run(
    training: runs.UserTraining,
    build: Callable[[], Any],
    native_step: Callable[..., Any] | None,
    start: Moment,
    files: Path | None,
    rank: int,
) -> list[Snapshot]:
    """The snapshots of the parts as they were built, before the first step that is run, and after each.

    `start` is the first moment of fairscale's run. This run starts there, or else resumes from `files`.
    """
    check, log = runs.LibraryCheck(None, is_resuming=files is not None), StepLog()
    log.install()
    runs.seed(0)
    with check.watching():
        built = build()
    arguments, parts = runs.arguments_from(built), find_parts(built, "native")
    _require_comparable(parts, start[rank])
    as_built = _take_snapshot(parts, None, log)
    reference = WholeReference(start, [as_built], rank)
    if files is None:
        try:
            load_initial_weights(parts, reference.snapshot())
        except LayoutUnknown:
            return [as_built] * 2  # the caller meets the same error when it compares, and knows the recording's name
    elif training.load is not None:
        with runs.LibraryCheck(None).watching():
            training.load(*arguments, files)
    else:
        try:
            Resumption(parts, files, start, reference.renamings).load(as_built["trains"])
        except CheckpointError as error:
            error.advice += " To call compat.checkpoint.load with options, pass your own `save` and `load`."
            raise
    log.clear()
    snapshots = [as_built, _take_snapshot(parts, None, log)]
    for index in range(0 if files is None else training.resume_at, training.steps):
        runs.seed_for_step(index, rank)
        log.clear()
        try:
            with check.watching():
                result = (native_step or training.step)(*arguments, index)
        except AttributeError as error:
            if native_step is None and any(error.obj is part for part in parts.values()):
                raise AttributeError(f"{error}. If only fairscale has that, pass `native_step`.") from error
            raise
        snapshots.append(_take_snapshot(parts, result, log))
    return snapshots


def build_by_other_chance(build: Callable[[], Any], rank: int) -> Snapshot:
    """The snapshot of the parts as they are built from another seed, with a mark in all memory that is not set."""
    runs.seed(1)
    torch.use_deterministic_algorithms(True, warn_only=True)  # `torch.empty` then gives NaN
    return _take_snapshot(find_parts(build(), "native"), None, StepLog())


def _take_snapshot(parts: dict[str, Any], result: Any, log: StepLog) -> Snapshot:
    reshard(modules_in(parts))
    return take_whole_snapshot(parts, result, log, averaged_parameters(modules_in(parts)), use_state_dicts=True)


def _require_comparable(parts: dict[str, Any], start: Snapshot) -> None:
    if any(map(is_fsdp1, modules_in(parts))):
        raise ValueError("`native` used torch's FullyShardedDataParallel, which is deprecated. Use fully_shard.")
    expected_names = [*start["weights"], *start["state"]]
    if set(expected_names) != set(parts) or start["weights"].keys() != models_in(parts).keys():
        raise ValueError(
            f"`build` returned {', '.join(expected_names)}, and `native` returned {', '.join(parts)}. "
            "Return the same things, in the same order or under the same keys."
        )
