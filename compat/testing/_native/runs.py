"""One rank's part in a run of the user's plain torch code."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from compat._torch.fsdp1 import is_fsdp1
from compat.checkpoint import CheckpointError
from compat.testing import _parts, _runs
from compat.testing._native.pieces import LayoutUnknown
from compat.testing._native.reference import WholeReference
from compat.testing._native.resuming import Resumption
from compat.testing._native.snapshots import take_whole_snapshot
from compat.testing._native.starting import load_initial_weights
from compat.testing._snapshots import Snapshot


def run(
    training: _runs.Training,
    build: Callable[[], Any],
    native_step: Callable[..., Any] | None,
    start: list[Snapshot],
    files: Path | None,
    rank: int,
) -> list[Snapshot]:
    """The whole state before the first step that is run, and after each.

    `start` has the first snapshot of each of fairscale's ranks. The run starts there, or else resumes from `files`.
    """
    _runs.seed_for_building()
    built = build()
    arguments, parts = _runs.arguments_from(built), _parts.find_parts(built, "native")
    _require_plain_torch(parts)
    _require_same_parts(parts, start[rank])
    as_built = take_whole_snapshot(parts, None)
    reference = WholeReference(start, as_built, rank)
    if files is None:
        try:
            load_initial_weights(parts, reference.snapshot())
        except LayoutUnknown:
            return [as_built]  # the caller meets the same error when it compares, and knows the recording's name
    elif training.load is not None:
        training.load(*arguments, files)
    else:
        try:
            Resumption(parts, files, start, reference.renamings).load(as_built["trains"])
        except CheckpointError as error:
            error.advice += " To call compat.checkpoint.load with options, pass your own `save` and `load`."
            raise
    snapshots = [take_whole_snapshot(parts, None)]
    for index in range(0 if files is None else training.resume_at, training.steps):
        _runs.seed_for_step(index, rank)
        try:
            result = (native_step or training.step)(*arguments, index)
        except AttributeError as error:
            if native_step is None and any(error.obj is part for part in parts.values()):
                raise AttributeError(f"{error}. If only fairscale has that, pass `native_step`.") from error
            raise
        snapshots.append(take_whole_snapshot(parts, result))
    return snapshots


def _require_plain_torch(parts: dict[str, Any]) -> None:
    for library in ("fairscale", "compat"):
        if cls := _parts.class_from(library, parts):
            raise ValueError(
                f"`native` used {library}'s {cls.__name__}, so it is not plain torch. "
                "migration_guide/going_native.md has the replacements. To test the shims, leave out `native`."
            )
    if any(is_fsdp1(module) for model in _parts.models_in(parts).values() for module in model.modules()):
        raise ValueError("`native` used torch's FullyShardedDataParallel, which is deprecated. Use fully_shard.")


def _require_same_parts(parts: dict[str, Any], start: Snapshot) -> None:
    theirs = [*start["weights"], *start["state"]]
    if set(theirs) != set(parts) or start["weights"].keys() != _parts.models_in(parts).keys():
        raise ValueError(
            f"`build` returned {', '.join(theirs)}, and `native` returned {', '.join(parts)}. "
            "Return the same things, in the same order or under the same keys."
        )
