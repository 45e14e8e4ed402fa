"""One rank's part in a run of the user's training on fairscale or the shims."""

import contextlib
import importlib
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from compat.testing import _oracle
from compat.testing._kit import files
from compat.testing._kit.parts import find_parts, modules_in
from compat.testing._snapshots.format import Snapshot
from compat.testing._snapshots.kinds import models_in
from compat.testing._snapshots.layouts import notes_on_fairscale
from compat.testing._snapshots.local import take_local_snapshot
from compat.testing._snapshots.step_log import StepLog, averaged_parameters
from compat.testing._usage import DISPLACED, FAIRSCALE, SHIMS, Usage


@dataclass(frozen=True)
class UserTraining:
    """The user's functions, and the steps that they are run for."""

    build: Callable[[Any], Any]
    step: Callable[..., Any]
    save: Callable[..., Any] | None
    load: Callable[..., Any] | None
    steps: int
    resume_at: int


class LibraryCheck:
    """Holds the user's functions to the library that they should use, or with None to plain torch.

    That slows them down, so a resumed run, which calls the same functions again, is not watched.
    """

    def __init__(self, library: str | None, *, is_resuming: bool = False) -> None:
        self._library = library
        self._libraries_to_watch = set() if is_resuming else {FAIRSCALE, SHIMS}
        self.used: dict[str, str] = {}  # by library, the first of its names that was called

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Note which libraries are called in the block, and raise if one of them should not be."""
        usage = Usage(self.used.__setitem__, expected=self._library)
        usage.watch(*(self._libraries_to_watch - self.used.keys()))
        try:
            yield
            if usage.is_displaced:
                raise ValueError(f"The run proves nothing, because {DISPLACED}.")
        finally:
            usage.stop()
            self._refuse_other_library()  # also after an error, which it may well have caused

    def _refuse_other_library(self) -> None:
        for library, name in self.used.items():
            if self._library is None:
                raise ValueError(
                    f"`native` used {library}'s {name}, so it is not plain torch. "
                    "migration_guide/going_native.md has the replacements. To test the shims, leave out `native`."
                )
            if library != self._library:
                raise ValueError(
                    f"`build` was given {self._library}, and used {library}'s {name}. "
                    "Take each class and function from its argument, as in `library.optim.OSS`."
                )


def run(
    training: UserTraining, library: str, folder: Path, is_resuming: bool, rank: int
) -> tuple[list[Snapshot], bool]:
    """The snapshots before the first step that is run and after each, and whether this rank used the library.

    A run that is not resuming saves to `folder`.
    """
    module = _oracle.prepared_fairscale() if library == FAIRSCALE else importlib.import_module(library)
    check, log = LibraryCheck(library, is_resuming=is_resuming), StepLog()
    log.install()
    seed(0)
    with check.watching():
        built = training.build(module)
    arguments, parts = arguments_from(built), find_parts(built, "build")
    if is_resuming and training.load is not None:
        training.load(*arguments, folder)
    elif is_resuming:
        files.load_parts(parts, folder)

    def take_snapshot(result: Any) -> Snapshot:
        snapshot = take_local_snapshot(parts, result, log, averaged_parameters(modules_in(parts)), use_state_dicts=True)
        if library == FAIRSCALE:
            snapshot |= notes_on_fairscale(models_in(parts))
        return snapshot

    log.clear()
    snapshots = [take_snapshot(None)]
    for index in range(training.resume_at if is_resuming else 0, training.steps):
        if index == training.resume_at and not is_resuming:
            if training.save is not None:
                training.save(*arguments, folder)
            else:
                files.save_parts(parts, folder)
        seed_for_step(index, rank)
        log.clear()
        with check.watching():
            result = training.step(*arguments, index)
        snapshots.append(take_snapshot(result))
    return snapshots, library in check.used


def arguments_from(built: Any) -> tuple[Any, ...]:
    """The leading arguments of the user's `step`, `save` and `load`."""
    return built if isinstance(built, tuple) else (built,)


def seed_for_step(index: int, rank: int) -> None:
    """Give each rank and step its own seed, which a resumed run gets too."""
    seed(1 + index * dist.get_world_size() + rank)


def seed(number: int) -> None:
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)
