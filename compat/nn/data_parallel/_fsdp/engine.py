"""Forward and backward passes of wrappers: when a model has whole parameters, and when its runtimes are rebuilt."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compat._torch.autograd import call_after_backward, is_in_backward
from compat._torch.tensors import write_count
from compat.nn.data_parallel._fsdp import boundary, evaluation
from compat.nn.data_parallel._fsdp.gradient_link import linked
from compat.nn.data_parallel._fsdp.reduction import Divisors
from compat.nn.data_parallel._fsdp.runtime import LocalRuntime, Settings, ShardedRuntime, connect
from compat.nn.data_parallel._fsdp.shards import Shard
from compat.nn.data_parallel._fsdp.unsynced import Unsynced

Views = list[list[torch.Tensor]]  # for each shard, the whole parameters


class Engine:
    """Runs one wrapper's module with whole parameters."""

    def __init__(self, shards: list[Shard], divisors: Divisors) -> None:
        self.shards = shards
        self.divisors = divisors
        self.family: Family | None = None
        self.runtime: LocalRuntime | ShardedRuntime | None = None
        self._syncs = True
        self._built_for: tuple[Any, ...] = ()
        self._gathered_at: list[int] = []
        self._backward_views: Views | None = None
        self._reached: set[Shard] = set()  # by gradients that are not reduced yet
        self._unsynced: Unsynced | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.shards, self.divisors)

    @property
    def syncs(self) -> bool:
        """Whether a backward pass reduces gradients."""
        return self._syncs

    @syncs.setter
    def syncs(self, syncs: bool) -> None:
        self._syncs = syncs
        if isinstance(self.runtime, ShardedRuntime):
            self.runtime.module.set_requires_gradient_sync(syncs)

    @property
    def is_gathered(self) -> bool:
        return self.runtime is not None and self.runtime.is_gathered

    @property
    def has_unsynced_gradients(self) -> bool:
        return self._unsynced is not None and not all(self._unsynced.cleared())

    def run(self, module: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self.runtime is not None and self.family is not None
        inputs = boundary.tensors_with_gradients((args, kwargs)) if isinstance(self.runtime, ShardedRuntime) else []
        is_inference = torch.is_inference_mode_enabled()
        outcome: list[Any] = []
        failure: list[BaseException] = []

        def body(wholes: Sequence[torch.Tensor], hooked: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
            try:
                with torch.inference_mode() if is_inference else contextlib.nullcontext():
                    output, exits = self._compute(module, (args, kwargs), wholes, inputs, hooked)
            except BaseException as error:  # raised below, after torch has finished its forward pass in order
                failure.append(error)
                return ()
            outcome.append(output)
            return exits

        self.family.depth += 1
        try:
            with outside_inference_mode():
                self.runtime.run(body, inputs)
        except BaseException:
            self.family.is_broken = True
            raise
        finally:
            self.family.depth -= 1
            self._after_forward()
        if failure:
            raise failure.pop()
        return outcome.pop()

    def recover(self) -> None:
        if self.family is not None:
            self.family.recover()

    def release(self) -> None:
        """Drop the gathered parameters. A backward pass that is still to come gathers them again."""
        if self.runtime is not None and self.runtime.is_gathered:
            self.runtime.release()
            self._hide()

    def expect_load(self) -> None:
        self.release()
        if self._unsynced is not None:
            self._unsynced.expect_load()

    def _compute(
        self,
        module: Callable[..., Any],
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        wholes: Sequence[torch.Tensor],
        inputs: Sequence[torch.Tensor],
        hooked: Sequence[torch.Tensor],
    ) -> tuple[Any, list[torch.Tensor]]:
        """The module's output, and the tensors whose gradients show that a backward pass has reached this wrapper."""
        assert self.family is not None
        runtime, trainable = self.runtime, []
        if isinstance(runtime, ShardedRuntime) and torch.is_grad_enabled():
            # A gradient can reach a unit without passing through an output, and must be reduced then too.
            wholes = linked(wholes, [shard.parameter for shard in self.shards])
            trainable = [whole for whole in wholes if whole.requires_grad]
        views = [shard.packing.split(whole) for shard, whole in zip(self.shards, wholes, strict=True)]
        self._show(views)
        output = boundary.call_with_hooked_inputs(module, arguments, inputs, hooked)
        if isinstance(runtime, ShardedRuntime):
            output = boundary.detach_from_units(output, wholes)
        exits = [
            tensor
            for tensor in boundary.tensors_with_gradients(output)
            if tensor.grad_fn is not None and not any(tensor is given for given in inputs)
        ]
        if isinstance(runtime, ShardedRuntime) and not exits and (trainable or inputs):
            runtime.stay_gathered()  # the results left in an object of another kind, so nothing would gather in time
        for tensor in exits if self.shards else []:
            tensor.register_hook(functools.partial(self._before_backward, self.family, views))
        for shard, whole in zip(self.shards, wholes, strict=True) if trainable else []:
            if whole.requires_grad:
                whole.register_hook(functools.partial(self._on_gradient, self.family, shard))
        return output, exits + trainable

    def _after_forward(self) -> None:
        assert self.runtime is not None
        self._gathered_at = self._write_counts()
        if self._backward_views is not None:
            self._show(self._backward_views)
            return
        for shard in self.shards:
            # As in fairscale, flattened parameters stay usable for as long as they stay gathered.
            if not (shard.flattener and self.runtime.is_gathered):
                shard.hide()

    def _before_backward(self, family: "Family", views: Views, gradient: torch.Tensor) -> None:
        family.begin_backward()
        if torch.is_grad_enabled() and isinstance(self.runtime, ShardedRuntime):
            raise RuntimeError(
                "create_graph=True cannot pass through sharded parameters, which are freed after each backward pass. "
                "Train this model with OSS and DistributedDataParallel."
            )
        self._backward_views = views
        self._show(views)  # activation checkpointing runs parts of the module again

    def _on_gradient(self, family: "Family", shard: Shard, gradient: torch.Tensor | None) -> None:
        family.begin_backward()
        if gradient is not None:
            self._reached.add(shard)

    def _after_backward(self) -> None:
        if self._syncs:
            self._reached.clear()
        self._unsynced = Unsynced([shard.parameter for shard in self._reached]) if self._reached else None
        self._backward_views = None
        if isinstance(self.runtime, LocalRuntime):
            self.runtime.release()
        self._hide()

    def _show(self, views: Views) -> None:
        for shard, parameters in zip(self.shards, views, strict=True):
            shard.show(parameters)

    def _hide(self) -> None:
        for shard in self.shards:
            shard.hide()

    def _write_counts(self) -> list[int]:
        return [write_count(shard.parameter) for shard in self.shards]

    def _signature(self, settings: Settings) -> tuple[Any, ...]:
        """A runtime holds aliases of the shards, which `p.data = ...`, a cast or a move leaves behind."""
        return settings, [(shard.parameter.data_ptr(), shard.parameter.dtype) for shard in self.shards]

    def _start(self, family: "Family", settings: Settings) -> None:
        parameters = [shard.parameter for shard in self.shards]
        runtime = LocalRuntime if settings.groups.is_alone else ShardedRuntime
        self.runtime = runtime(parameters, settings, self.divisors)
        self.family, self._built_for = family, self._signature(settings)
        self.syncs = self._syncs

    def _stop(self, *, is_broken: bool) -> None:
        if not is_broken:
            self.release()
        self._hide()
        self.family = self.runtime = self._backward_views = self._unsynced = None
        self._reached.clear()


class Family:
    """Engines whose runtimes were built together. They share a backward pass, and are rebuilt together."""

    def __init__(self, members: dict[Engine, Settings]) -> None:
        self.engines = list(members)
        self.depth = 0  # of forward passes that are running
        self.is_broken = False  # an exception interrupted torch, whose state cannot be trusted now
        self._is_in_backward = False
        self._groups = {settings.groups for settings in members.values()}
        self._evaluated: evaluation.ShardCopies | None = None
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

        A rank cannot tell that another has written to its shard, so the root gathers anew. The exception is evaluation
        of a model that stays whole, which needs no communication in fairscale after the first pass.
        """
        for engine in members:
            if engine._gathered_at != engine._write_counts():
                engine.release()
        if not is_root:
            return
        sharded = [engine for engine in members if engine.shards and isinstance(engine.runtime, ShardedRuntime)]
        may_reuse = is_evaluating and sharded and not any(members[engine].reshard_after_forward for engine in sharded)
        if may_reuse and self._evaluated is not None and self._evaluated.are_current():
            return
        for engine in members:
            engine.release()
        shards = [shard.parameter for engine in sharded for shard in engine.shards]
        self._evaluated = evaluation.ShardCopies(shards, members[sharded[0]].groups) if may_reuse else None

    def _cleared(self) -> list[bool]:
        return [flag for engine in self.engines if engine._unsynced is not None for flag in engine._unsynced.cleared()]

    def _end_backward(self) -> None:
        self._is_in_backward = False
        for groups in self._groups:
            evaluation.note_backward(groups)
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
    families = {engine.family for engine in members}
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


def outside_inference_mode() -> contextlib.ExitStack:
    """Tensors made in inference mode cannot be trained, and what a runtime allocates lasts."""
    stack = contextlib.ExitStack()
    if torch.is_inference_mode_enabled():
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
    return stack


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
