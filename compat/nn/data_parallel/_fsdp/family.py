"""The wrappers that run together: when their runtimes are rebuilt, and when they gather again."""

from collections.abc import Iterable
from typing import cast

import torch

from compat._torch.autograd import call_after_backward, is_in_backward
from compat.nn.data_parallel._fsdp import reuse
from compat.nn.data_parallel._fsdp.engine import Engine
from compat.nn.data_parallel._fsdp.runtime import Settings, ShardedRuntime, connect


class Family:
    """Engines whose runtimes were built together. They share a backward pass, and are rebuilt together."""

    def __init__(self, members: dict[Engine, Settings]) -> None:
        self.engines = list(members)
        self.depth = 0  # of forward passes that are running
        self.is_broken = False  # an exception interrupted torch, whose state cannot be trusted now
        self._is_in_backward = False
        self._groups = {settings.groups for settings in members.values()}
        self._evaluation: reuse.Evaluation | None = None
        self._accumulations: dict[tuple[Engine, ...], reuse.Accumulation] = {}
        for engine, settings in members.items():
            engine._start(self, settings)
        by_device: dict[torch.device, list[ShardedRuntime]] = {}
        for engine, settings in members.items():
            if isinstance(engine.runtime, ShardedRuntime):
                by_device.setdefault(settings.device, []).append(engine.runtime)
        for runtimes in by_device.values():
            connect(runtimes)

    def begin_backward(self) -> None:
        if not self._is_in_backward:
            self._is_in_backward = True
            call_after_backward(self._end_backward)
            cleared = self._cleared()
            if cleared and all(cleared):
                raise RuntimeError(
                    "zero_grad() cannot drop the gradients from no_sync() between a forward pass and its backward "
                    "pass. Call it before the forward pass."
                )

    def release_stale(self, members: dict[Engine, Settings], *, is_root: bool, is_evaluating: bool) -> None:
        """Before a forward pass, drop gathered parameters that may differ from the shards.

        A rank cannot tell that another has written to its shard, so the root gathers anew. There are two exceptions,
        in which fairscale does not communicate either: accumulation, and evaluation of a model that stays whole.
        """
        for engine in members:
            if engine.has_stale_parameters or (engine.has_outlasted_backward and not is_root):
                engine.release()
        if not is_root:
            return
        syncs = all(engine.syncs for engine in members)
        if (self._accumulations or not syncs) and (torch.is_grad_enabled() or not is_evaluating):
            self._evaluation = None
            self._release_while_accumulating(members, syncs=syncs)
        else:
            self._accumulations = {}
            self._release_unless_evaluating(members, is_evaluating=is_evaluating)

    def _release_unless_evaluating(self, members: dict[Engine, Settings], *, is_evaluating: bool) -> None:
        sharded = [engine for engine in members if engine.gathers]
        may_reuse = is_evaluating and sharded and not any(members[engine].reshard_after_forward for engine in sharded)
        if may_reuse and self._evaluation is not None and self._evaluation.may_continue():
            return
        for engine in members:
            engine.release()
        self._evaluation = reuse.Evaluation(_shards_of(sharded), members[sharded[0]].groups) if may_reuse else None

    def _release_while_accumulating(self, members: dict[Engine, Settings], *, syncs: bool) -> None:
        staying: dict[str, list[Engine]] = {}  # by their ranks
        communicates = syncs
        for engine, settings in members.items():
            if engine.gathers and not settings.reshard_after_forward:
                staying.setdefault(str(settings.groups.grid), []).append(engine)
            else:
                communicates |= engine.gathers
                engine.release()
        previous, self._accumulations = self._accumulations, {}
        for engines in map(tuple, staying.values()):
            accumulation = previous.get(engines)
            is_still_gathered = not any(engine.was_released for engine in engines)
            if not (accumulation and accumulation.may_continue(is_still_gathered, must_confer=communicates)):
                accumulation = None
                for engine in engines:
                    engine.release()
                    engine.was_released = False
            if not syncs:
                settings = members[engines[0]]
                fresh = accumulation or reuse.Accumulation(_shards_of(engines), settings.groups, settings.device)
                self._accumulations[engines] = fresh

    def _cleared(self) -> list[bool]:
        return [flag for engine in self.engines if engine._unsynced is not None for flag in engine._unsynced.cleared()]

    def _end_backward(self) -> None:
        self._is_in_backward = False
        for groups in self._groups:
            reuse.note_backward(groups)
        if all(engine.syncs for engine in self.engines):
            self._accumulations = {}
        for engine in self.engines:
            engine._after_backward()

    def recover(self) -> None:
        """After a backward pass that raised, give the model its shards back. Its partial gradients are lost."""
        if self._is_in_backward and not is_in_backward():
            self._is_in_backward, self.is_broken = False, True
            for engine in self.engines:
                engine._backward_views = None
                engine._hide()

    def must_stop(self) -> bool:
        self.recover()
        if any(engine._unsynced is not None and engine._unsynced.is_edited() for engine in self.engines):
            raise RuntimeError(
                "a gradient was changed after a backward pass under no_sync(), and .grad does not hold those gradients "
                "yet. Scale or clip after the last backward pass, or call zero_grad()."
            )
        return self.is_broken or any(self._cleared())

    def stop(self) -> None:
        if any(engine.has_unsynced_gradients for engine in self.engines):
            raise RuntimeError(
                "gradients from no_sync() are waiting to be reduced, and the model cannot keep them: a pass failed, or "
                "parameters were moved, replaced or partly zeroed. Call zero_grad() on the whole model."
            )
        missed_a_step = any(e._unsynced is not None and e._unsynced.missed_a_step() for e in self.engines)
        for engine in self.engines:
            engine._stop(is_broken=self.is_broken)
        if missed_a_step:
            raise RuntimeError(
                "the optimizer stepped after a backward pass under no_sync(), so it did not see those gradients. "
                "Run the last backward pass before each step outside no_sync()."
            )


def prepare(members: dict[Engine, Settings], *, is_root: bool, is_evaluating: bool) -> None:
    """Before a forward pass from outside, make sure that the engines' runtimes gather today's weights."""
    families = {cast(Family | None, engine.family) for engine in members}
    must_stop = [family.must_stop() for family in families if family is not None]
    _check_registered(members)
    is_current = len(families) == 1 and None not in families and not any(must_stop)
    is_current = is_current and all(e._built_for == e._signature(settings) for e, settings in members.items())
    family = families.pop() if is_current else None
    if family is None:
        for old in filter(None, families):
            old.stop()
        for engine, settings in members.items():
            for shard in engine.shards:
                _place(shard.parameter, settings)
        family = Family(members)
    family.release_stale(members, is_root=is_root, is_evaluating=is_evaluating)


def _shards_of(engines: Iterable[Engine]) -> list[torch.Tensor]:
    return [shard.parameter for engine in engines for shard in engine.shards]


def _check_registered(members: dict[Engine, Settings]) -> None:
    for engine in members:
        for shard in engine.shards:
            if shard.registered() is not shard.parameter:
                raise RuntimeError(
                    f"{shard.key} was replaced after it was sharded. Replace it before wrapping, "
                    "or change its values inside `with model.summon_full_params():`."
                )


def _place(parameter: torch.Tensor, settings: Settings) -> None:
    data = parameter.data.contiguous()
    if settings.offload and settings.device.type != "cpu":
        data = data.cpu().pin_memory()
    elif data.device != settings.device:
        raise RuntimeError(f"the wrapper computes on {settings.device}, but its parameters are on {data.device}")
    parameter.data = data
