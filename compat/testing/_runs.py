"""One rank's part in a run of the user's training."""

import importlib
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from compat.testing import _oracle, _parts
from compat.testing._layouts import has_mixed_precision, layout_of
from compat.testing._snapshots import Snapshot, take_snapshot


@dataclass(frozen=True)
class Training:
    build: Callable[[Any], Any]
    step: Callable[..., Any]
    save: Callable[..., Any] | None
    load: Callable[..., Any] | None
    steps: int
    resume_at: int


def run(training: Training, library: str, folder: Path, is_resuming: bool, rank: int) -> list[Snapshot]:
    """The state before the first step that is run, and after each. A run that is not resuming saves to `folder`."""
    module = _oracle.prepared_fairscale() if library == "fairscale" else importlib.import_module(library)
    seed_for_building()
    built = training.build(module)
    arguments, parts = arguments_from(built), _parts.find_parts(built)
    _parts.require_built_from(library, parts)
    if is_resuming and training.load is not None:
        training.load(*arguments, folder)
    elif is_resuming:
        _parts.load_parts(parts, folder)
    snapshots = [take_snapshot(parts, None)]
    for index in range(training.resume_at if is_resuming else 0, training.steps):
        if index == training.resume_at and not is_resuming:
            if training.save is not None:
                training.save(*arguments, folder)
            else:
                _parts.save_parts(parts, folder)
        seed_for_step(index, rank)
        snapshots.append(take_snapshot(parts, training.step(*arguments, index)))
    if library != "fairscale":
        return snapshots
    layouts = {name: layout_of(model) for name, model in _parts.models_in(parts).items()}
    is_mixed = any(map(has_mixed_precision, _parts.models_in(parts).values()))
    return [{**snapshot, "layouts": layouts, "mixed_precision": is_mixed} for snapshot in snapshots]


def arguments_from(built: Any) -> tuple[Any, ...]:
    """The leading arguments of the user's `step`, `save` and `load`."""
    return built if isinstance(built, tuple) else (built,)


def seed_for_building() -> None:
    _seed(0)


def seed_for_step(index: int, rank: int) -> None:
    _seed(1 + index * dist.get_world_size() + rank)


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
