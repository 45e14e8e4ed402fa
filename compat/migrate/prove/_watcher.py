"""The part of `prove` that lives in the user's processes: it takes a snapshot after each step of an optimizer.

A step's snapshot has the optimizer that stepped, and the models that it trains. It has three more keys.

    optimizer_number    counts the optimizers from 0, in the order of their first steps
    other_models        a snapshot of each model that no optimizer trains, such as a moving average
    idle_optimizers     the classes of the optimizers whose parameters no step has covered yet
"""

import gc
import itertools
import sys
import time
import traceback
import weakref
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from compat._torch.fsdp1 import is_fsdp1
from compat._torch.modules import never_compiled
from compat.migrate.prove._census import Census, models_among
from compat.migrate.prove._folder import START, RunFolder, Side
from compat.migrate.prove._rendezvous import note_rendezvous_files
from compat.testing._oracle import corrected_fairscale
from compat.testing._snapshots.format import Snapshot
from compat.testing._snapshots.kinds import models_in, parameters_of
from compat.testing._snapshots.layouts import notes_on_fairscale
from compat.testing._snapshots.local import take_local_snapshot
from compat.testing._snapshots.step_log import StepLog, averaged_parameters, skips_this_step
from compat.testing._snapshots.whole import reshard, take_whole_snapshot
from compat.testing._usage import DISPLACED, FAIRSCALE, SHIMS, Usage

# The code of the function that torch puts around every optimizer's `step`, and that calls the hooks.
_AROUND_STEP = Optimizer.profile_hook_step(lambda: None).__code__


class _Unwatchable(Exception):
    """The program does something that cannot be compared. The message says what."""


class Watcher:
    """Seeds torch and watches this process from now on. It patches torch for good."""

    def __init__(self, folder: Path) -> None:
        self._folder = RunFolder(folder)
        self._usage = Usage(self._folder.write_note, expected=self._folder.side.library)
        self._modules, self._optimizers, self._log = Census(nn.Module), Census(Optimizer), StepLog()
        self._rank: int | None = None  # until the first step
        self._optimizer_numbers = weakref.WeakKeyDictionary[Optimizer, int]()
        self._next_number = itertools.count()
        self._stepped_parameters: set[int] = set()
        self._log.install()
        register_optimizer_step_pre_hook(never_compiled(lambda optimizer, *_: self._on_hook(optimizer, False)))
        register_optimizer_step_post_hook(never_compiled(lambda optimizer, *_: self._on_hook(optimizer, True)))
        note_rendezvous_files(self._folder)
        if self._folder.is_seeded:
            torch.manual_seed(0)
        gc.freeze()  # what torch's import left would make each collection slow

    def notice_fairscale(self, fairscale: ModuleType) -> None:
        """Call this when the program has imported `fairscale`, which may be the alias of compat.run."""
        if hasattr(fairscale, "_IS_ALIAS"):
            return
        if self._folder.side is Side.FAIRSCALE:
            corrected_fairscale()
        self._usage.watch(FAIRSCALE)

    def notice_shims(self) -> None:
        """Call this when the program has imported a package of shims."""
        self._usage.watch(SHIMS)

    def _on_hook(self, optimizer: Optimizer, is_after_step: bool) -> None:
        callers = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        if not _is_training_step(callers) or skips_this_step(optimizer):
            return
        try:
            if self._usage.is_displaced:
                raise _Unwatchable(DISPLACED)
            if is_after_step:
                self._after_step(optimizer, callers)
            elif self._rank is None:
                self._before_first_step(optimizer)
        except _Unwatchable as error:
            self._give_up(str(error))
        except Exception as error:  # the program must not catch it, and go on unwatched
            traceback.print_exc()
            self._give_up(f"a snapshot failed with {type(error).__name__}: {error}")

    def _before_first_step(self, optimizer: Optimizer) -> None:
        """Make this process one of the run's ranks, and keep the state from which it starts."""
        rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if not self._folder.claim(rank):
            raise _Unwatchable(f"two processes train as rank {rank} at once. Give `prove` one job at a time")
        if self._folder.world_size not in (0, world_size):
            raise _Unwatchable(f"it trains on {self._folder.world_size} ranks, and then on {world_size}")
        self._folder.write_note("world size", world_size)
        self._rank = rank
        if self._folder.steps_of(rank) == 0:  # or else an earlier process of the command took some
            self._folder.write_snapshot(rank, START, self._snapshot(optimizer, with_other_models=False))

    def _after_step(self, optimizer: Optimizer, callers: list[FrameType]) -> None:
        """Write the step's snapshot. After the last one that is wanted, this does not return."""
        assert self._rank is not None
        self._stepped_parameters.update(map(id, parameters_of(optimizer)))
        snapshot = self._snapshot(optimizer, with_other_models=True)
        snapshot["adaptive_rate"] = any(_module_of(frame).endswith(".optim.adascale") for frame in callers)
        snapshot["idle_optimizers"] = [
            type(other).__name__ for other in self._optimizers.living() if self._idles(other)
        ]
        self._log.clear()
        step = self._folder.steps_of(self._rank)
        self._folder.write_snapshot(self._rank, step, snapshot)
        if step + 1 >= self._folder.steps:
            _wait_to_be_ended()

    def _idles(self, optimizer: Optimizer) -> bool:
        """Whether an optimizer has work that no step has covered. A GAN freezes one model in the other's turn."""
        parameters = parameters_of(optimizer)
        waiting = [parameter for parameter in parameters if id(parameter) not in self._stepped_parameters]
        return any(parameter.requires_grad or len(waiting) == len(parameters) for parameter in waiting)

    def _snapshot(self, optimizer: Optimizer, *, with_other_models: bool) -> Snapshot:
        """The snapshot of an optimizer and of the models that it trains."""
        gc.collect()  # or a dropped model would count in one run, and not in the other
        modules = self._modules.living()
        if any(map(is_fsdp1, modules)):
            raise _Unwatchable("it uses torch's FullyShardedDataParallel, which is deprecated. Use fully_shard")
        if self._folder.side is Side.NATIVE:
            reshard(modules)
        trained = set(parameters_of(optimizer))
        trained_by_any = set(itertools.chain.from_iterable(map(parameters_of, self._optimizers.living())))
        parts: dict[str, Any] = {}
        other_models = []
        for model in models_among(modules):
            if not trained.isdisjoint(model.parameters()):
                parts[f"model_{len(parts) + 1}" if parts else "model"] = model
            elif with_other_models and trained_by_any.isdisjoint(model.parameters()):
                other_models.append(self._snapshot_of({"other_model": model}, set()))
        snapshot = self._snapshot_of({**parts, "optimizer": optimizer}, averaged_parameters(modules))
        if optimizer not in self._optimizer_numbers:
            self._optimizer_numbers[optimizer] = next(self._next_number)
        return snapshot | {"optimizer_number": self._optimizer_numbers[optimizer], "other_models": other_models}

    def _snapshot_of(self, parts: dict[str, Any], averaged: set[torch.Tensor]) -> Snapshot:
        take = take_whole_snapshot if self._folder.side is Side.NATIVE else take_local_snapshot
        snapshot = take(parts, None, self._log, averaged, use_state_dicts=False)
        if self._folder.side is Side.FAIRSCALE:
            snapshot |= notes_on_fairscale(models_in(parts))
        return snapshot

    def _give_up(self, cause: str) -> NoReturn:
        self._folder.write_note("error", cause)
        _wait_to_be_ended()


def _is_training_step(callers: list[FrameType]) -> bool:
    """Whether a step is neither inside another, as in OSS, nor the one with which torch creates state for a load."""
    is_outermost = sum(frame.f_code is _AROUND_STEP for frame in callers) <= 1
    return is_outermost and not any(_module_of(frame).startswith("torch.distributed.checkpoint") for frame in callers)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _wait_to_be_ended() -> NoReturn:
    """Leaving would break the other ranks' connections, and going on would write the program's own files."""
    for stream in (sys.stdout, sys.stderr):
        if stream is not None and not stream.closed:
            stream.flush()
    while True:
        time.sleep(60)
