"""The forward and backward passes of one wrapper, and when its module has whole parameters."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from compat._torch.tensors import write_count
from compat.nn.data_parallel._fsdp import boundary
from compat.nn.data_parallel._fsdp.gradient_link import linked
from compat.nn.data_parallel._fsdp.lost_writes import Views, WriteGuard
from compat.nn.data_parallel._fsdp.reduction import Divisors
from compat.nn.data_parallel._fsdp.runtime import LocalRuntime, Settings, ShardedRuntime
from compat.nn.data_parallel._fsdp.shards import Shard
from compat.nn.data_parallel._fsdp.unsynced import Unsynced


class SharedPasses(Protocol):
    """What an engine asks of its family."""

    depth: int
    is_broken: bool

    def begin_backward(self) -> None:
        """Note that a backward pass has reached a member."""

    def recover(self) -> None:
        """Undo what a backward pass that raised has left behind."""


class Engine:
    """Runs one wrapper's module with whole parameters."""

    def __init__(self, shards: list[Shard], divisors: Divisors) -> None:
        self.shards = shards
        self.divisors = divisors
        self.was_released = False  # since the family last reset this
        self.has_outlasted_backward = False
        self._nonempty = [shard for shard in shards if shard.numel]  # torch cannot carry a unit without elements
        self._write_guard = WriteGuard()
        self.family: SharedPasses | None = None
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
            self.runtime.set_syncing(syncs)

    @property
    def is_gathered(self) -> bool:
        return self.runtime is not None and self.runtime.is_gathered

    @property
    def gathers(self) -> bool:
        """Whether whole parameters take communication."""
        return bool(self._nonempty) and isinstance(self.runtime, ShardedRuntime)

    @property
    def has_stale_parameters(self) -> bool:
        return self._gathered_at != self._write_counts()

    @property
    def has_unsynced_gradients(self) -> bool:
        return self._unsynced is not None and not all(self._unsynced.cleared())

    def run(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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
            self.was_released = True
            self._hide()

    def expect_load(self) -> None:
        self.release()
        if self._unsynced is not None:
            self._unsynced.expect_load()

    def _compute(
        self,
        module: torch.nn.Module,
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        wholes: Sequence[torch.Tensor],
        inputs: Sequence[torch.Tensor],
        hooked: Sequence[torch.Tensor],
    ) -> tuple[Any, list[torch.Tensor]]:
        """The module's output, and the tensors whose gradients show that a backward pass has reached this wrapper."""
        assert self.family is not None
        runtime = self.runtime
        trainable: dict[Shard, torch.Tensor] = {}
        if isinstance(runtime, ShardedRuntime) and torch.is_grad_enabled():
            # A gradient can reach a unit without passing through an output, and must be reduced then too.
            wholes = linked(wholes, [shard.parameter for shard in self._nonempty])
            trainable = {s: whole for s, whole in zip(self._nonempty, wholes, strict=True) if whole.requires_grad}
        views = self._views_of(wholes)
        self._show(views)
        with self._write_guard.watching(views if self.is_gathered else {}, is_training=module.training):
            output = boundary.call_with_hooked_inputs(module, arguments, inputs, hooked)
        if isinstance(runtime, ShardedRuntime):
            output = boundary.detach_from_units(output, wholes)
        exits = boundary.computed_tensors(output, inputs)
        if isinstance(runtime, ShardedRuntime) and not exits and (trainable or inputs):
            runtime.stay_gathered()  # the results left in an object of another kind, so nothing would gather in time
        if self.shards:
            for tensor in exits:
                tensor.register_hook(functools.partial(self._before_backward, self.family, views))
        for shard, whole in trainable.items():
            whole.register_hook(functools.partial(self._on_gradient, self.family, shard))
        return output, [*exits, *trainable.values()]

    def _views_of(self, wholes: Sequence[torch.Tensor]) -> Views:
        units = dict(zip(self._nonempty, wholes, strict=True))
        settings: Settings = self._built_for[0]
        for shard in self.shards:
            if not shard.numel:
                units[shard] = shard.parameter.to(settings.device, settings.compute_dtype)
        return {shard: shard.packing.split(whole) for shard, whole in units.items()}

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

    def _before_backward(self, family: SharedPasses, views: Views, gradient: torch.Tensor) -> None:
        family.begin_backward()
        if torch.is_grad_enabled() and isinstance(self.runtime, ShardedRuntime):
            raise RuntimeError(
                "create_graph=True cannot pass through sharded parameters, which are freed after each backward pass. "
                "Train this model with OSS and DistributedDataParallel."
            )
        self._backward_views = views
        self._show(views)  # activation checkpointing runs parts of the module again

    def _on_gradient(self, family: SharedPasses, shard: Shard, gradient: torch.Tensor | None) -> None:
        family.begin_backward()
        if gradient is not None:
            self._reached.add(shard)

    def _after_backward(self) -> None:
        if self._syncs:
            self._reached.clear()
        self._unsynced = Unsynced([shard.parameter for shard in self._reached]) if self._reached else None
        self._backward_views = None
        self.has_outlasted_backward = not self._syncs
        if isinstance(self.runtime, LocalRuntime):
            self.runtime.release()
        self._hide()

    def _show(self, views: Views) -> None:
        for shard, parameters in views.items():
            shard.show(parameters)

    def _hide(self) -> None:
        for shard in self.shards:
            shard.hide()

    def _write_counts(self) -> list[int]:
        return [write_count(shard.parameter) for shard in self.shards]

    def _signature(self, settings: Settings) -> tuple[Any, ...]:
        """What a runtime depends on. It holds aliases of the shards, which `p.data = ...` or a move leaves behind."""
        return settings, [(shard.parameter.data_ptr(), shard.parameter.dtype) for shard in self.shards]

    def _start(self, family: SharedPasses, settings: Settings) -> None:
        parameters = [shard.parameter for shard in self._nonempty]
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


def outside_inference_mode() -> contextlib.ExitStack:
    """A context for what a runtime allocates. That lasts, and a tensor from inference mode cannot be trained."""
    stack = contextlib.ExitStack()
    if torch.is_inference_mode_enabled():
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
    return stack
