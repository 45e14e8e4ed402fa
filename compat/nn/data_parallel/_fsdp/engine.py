"""The forward and backward passes of one wrapper, and when its module has whole parameters."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from compat._torch.autograd import accumulation_hooks, is_in_backward
from compat.nn.data_parallel._fsdp import boundary, reuse
from compat.nn.data_parallel._fsdp.gradient_link import linked
from compat.nn.data_parallel._fsdp.reduction import Divisors
from compat.nn.data_parallel._fsdp.runtime import LocalRuntime, Settings, ShardedRuntime
from compat.nn.data_parallel._fsdp.shards import Shard, Views
from compat.nn.data_parallel._fsdp.unsynced import UnsyncedGradient
from compat.nn.data_parallel._fsdp.writes import ShardWatch, WriteGuard
from compat.nn.data_parallel._hooks import weakly


class SharedPasses(Protocol):
    """What an engine asks of its `EngineTree`."""

    depth: int
    is_broken: bool

    def begin_backward(self) -> None:
        """Note that a backward pass has reached a member."""

    def wait_for_offloaded_shards(self) -> None:
        """Wait until the device has read the shards in the host's memory."""

    def recover(self) -> None:
        """Undo what a backward pass that raised has left behind."""


class Engine:
    """Runs one wrapper's module with whole parameters. It has a runtime from `start` until `stop`."""

    settings: Settings

    def __init__(self, shards: list[Shard], divisors: Divisors) -> None:
        self.shards = shards
        self.divisors = divisors
        self.is_root: bool | None = None  # None until the first forward pass, here or in a wrapper above
        self.syncs = True  # False under no_sync()
        self.got_gradient = False  # in the backward pass that is running
        self.stays: dict[object, reuse.Stay] = {}  # a root's, by shard group. They outlast the tree
        self.tree: SharedPasses | None = None
        self.runtime: LocalRuntime | ShardedRuntime | None = None
        self._nonempty = [shard for shard in shards if shard.numel]  # torch cannot carry a unit without elements
        self._gradients: list[UnsyncedGradient] = []  # one for each of those
        self._shard_memory: list[tuple[int, torch.dtype]] = []
        self._shard_watch: ShardWatch | None = None
        self._write_guard = WriteGuard()
        self._backward_views: Views | None = None
        self._is_shown = False  # the module may have whole parameters

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.shards, self.divisors)

    @property
    def is_gathered(self) -> bool:
        return self.runtime is not None and self.runtime.is_gathered

    @property
    def gathers(self) -> bool:
        """Whether whole parameters take communication."""
        return bool(self._nonempty) and isinstance(self.runtime, ShardedRuntime)

    def start(self, tree: SharedPasses, settings: Settings) -> None:
        """Build a runtime for these settings, as a member of `tree`."""
        parameters = [shard.parameter for shard in self._nonempty]
        self._gradients = list(map(UnsyncedGradient.of, parameters))
        if settings.groups.is_alone:
            self.runtime = LocalRuntime(parameters, settings, self.divisors)
        else:
            self.runtime = ShardedRuntime(self._gradients, settings, self.divisors)
        self.tree, self.settings, self._shard_memory = tree, settings, self._locate_shards()

    def stop(self, *, is_broken: bool) -> None:
        """Drop the runtime. One that an exception has broken is not asked to free anything."""
        if not is_broken:
            self.release()
        self.hide()
        self.tree = self.runtime = self._backward_views = self._shard_watch = None

    def is_built_for(self, settings: Settings) -> bool:
        """Whether the runtime still serves. It holds aliases of the shards, which `p.data = ...` or a move breaks."""
        return self.runtime is not None and (self.settings, self._shard_memory) == (settings, self._locate_shards())

    def run(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the module, and return its output."""
        assert self.runtime is not None and self.tree is not None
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

        self.tree.depth += 1
        try:
            with outside_inference_mode():
                self.runtime.run(body, inputs)
        except BaseException:
            self.tree.is_broken = True
            raise
        finally:
            self.tree.depth -= 1
            self._after_forward()
        if self.tree.depth == 0 and not is_in_backward():
            self.tree.wait_for_offloaded_shards()
        if failure:
            raise failure.pop()
        return outcome.pop()

    def watch_shards(self) -> None:
        """Keep a copy of the shards until the gathered parameters are released."""
        self._shard_watch = ShardWatch(self._nonempty, keeps_values=True)

    def is_as_watched(self) -> bool:
        """Whether nothing was written or released since `watch_shards`."""
        return self._shard_watch is not None and self._shard_watch.keeps_values and not self._shard_watch.saw_write()

    def has_stale_parameters(self) -> bool:
        return self._shard_watch is not None and self._shard_watch.saw_write()

    def has_unsynced_gradients(self) -> bool:
        return any(gradient.is_waiting() for gradient in self._gradients)

    def reduce_leftovers(self) -> None:
        """Reduce the gradients from `no_sync()` of the units that the last pass gave none."""
        assert isinstance(self.runtime, ShardedRuntime)
        for gradient in self._gradients:
            if gradient.is_waiting():
                self.runtime.reduce_alone(gradient)

    def leave_backward(self) -> None:
        """Give the module its shards back, at the end of a backward pass or after one that raised."""
        self._backward_views, self.got_gradient = None, False
        if isinstance(self.runtime, LocalRuntime):
            self.runtime.release()
        elif self.runtime is not None:
            self.runtime.set_done_with_wholes(False)
        self.hide()

    def recover(self) -> None:
        if self.tree is not None:
            self.tree.recover()

    def release(self) -> None:
        """Drop the gathered parameters. A backward pass that is still to come gathers them again."""
        self._shard_watch = None
        if self.runtime is not None and self.runtime.is_gathered:
            self.runtime.release()
            self.hide()

    def hide(self) -> None:
        """Take the whole parameters out of the module."""
        if self._is_shown:
            self._is_shown = False
            for shard in self.shards:
                shard.hide()

    def _compute(
        self,
        module: torch.nn.Module,
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        wholes: Sequence[torch.Tensor],
        inputs: Sequence[torch.Tensor],
        hooked: Sequence[torch.Tensor],
    ) -> tuple[Any, list[torch.Tensor]]:
        """The module's output, and the tensors whose gradients show that a backward pass has reached this wrapper."""
        assert self.tree is not None
        runtime = self.runtime
        trainable: list[torch.Tensor] = []
        if isinstance(runtime, ShardedRuntime):
            self._hook_wholes(wholes)
            wholes = linked(wholes, [shard.parameter for shard in self._nonempty])
            # A gradient can reach a unit without passing through an output, and must be reduced then too.
            trainable = [whole for whole in wholes if whole.grad_fn is not None]
        views = self._views_of(wholes)
        self._show(views)
        with self._write_guard.watching(views if self.is_gathered else {}, is_training=module.training):
            output = boundary.call_with_hooked_inputs(module, arguments, inputs, hooked)
        bases: list[torch.Tensor] = []
        if isinstance(runtime, ShardedRuntime):
            output, bases = boundary.detach_from_units(output, wholes)
        exits = boundary.computed_tensors((output, bases), inputs)
        if isinstance(runtime, ShardedRuntime) and not exits and (trainable or inputs):
            runtime.stay_gathered()  # the results left in an object of another kind, so nothing would gather in time
        if self.shards:
            for tensor in exits:
                tensor.register_hook(functools.partial(self._before_backward, self.tree, views))
        for whole in trainable:
            whole.register_hook(functools.partial(_begin_backward, self.tree))
        return output, [*exits, *trainable]

    def _hook_wholes(self, wholes: Sequence[torch.Tensor]) -> None:
        for whole, gradient in zip(wholes, self._gradients, strict=True):
            if not accumulation_hooks(whole):  # torch keeps a whole parameter from pass to pass
                whole.register_post_accumulate_grad_hook(functools.partial(weakly(self._route_gradient), gradient))

    def _route_gradient(self, unsynced: UnsyncedGradient, whole: torch.Tensor) -> None:
        """Autograd has summed a unit's gradient over all calls. torch reduces what this leaves in `whole.grad`."""
        if whole.grad is None or not isinstance(self.runtime, ShardedRuntime):
            return
        if not self.syncs:
            unsynced.add(whole.grad)
            whole.grad = None
            return
        if not self.got_gradient:
            self.got_gradient, self._shard_watch = True, None
            self.runtime.set_done_with_wholes(True)
            reuse.end_round(self.settings.groups, self.settings.device)
        if unsynced.is_waiting():
            unsynced.move_into(whole.grad)

    def _views_of(self, wholes: Sequence[torch.Tensor]) -> Views:
        """Each shard's whole parameters, as views of the gathered units."""
        units = dict(zip(self._nonempty, wholes, strict=True))
        for shard in self.shards:
            if not shard.numel:
                units[shard] = shard.parameter.to(self.settings.device, self.settings.compute_dtype)
        return {shard: shard.packing.split(whole) for shard, whole in units.items()}

    def _after_forward(self) -> None:
        """Leave the module with the parameters that it has between two calls."""
        is_gathered = self.is_gathered
        if is_gathered and self._shard_watch is None:
            self._shard_watch = ShardWatch(self._nonempty, keeps_values=False)
        if self._backward_views is not None:
            self._show(self._backward_views)
            return
        for shard in self.shards:
            # As in fairscale, flattened parameters stay usable for as long as they stay gathered.
            if not (shard.flattener and is_gathered):
                shard.hide()

    def _before_backward(self, tree: SharedPasses, views: Views, gradient: torch.Tensor) -> None:
        """A hook for when a backward pass enters the module, which then needs that call's whole parameters again."""
        tree.begin_backward()
        if torch.is_grad_enabled() and isinstance(self.runtime, ShardedRuntime):
            raise RuntimeError(
                "create_graph=True cannot pass through sharded parameters, which are freed after each backward pass. "
                "Train this model with OSS and DistributedDataParallel."
            )
        self._backward_views = views
        self._show(views)  # activation checkpointing runs parts of the module again

    def _show(self, views: Views) -> None:
        self._is_shown = True
        for shard, parameters in views.items():
            shard.show(parameters)

    def _locate_shards(self) -> list[tuple[int, torch.dtype]]:
        return [(shard.parameter.data_ptr(), shard.parameter.dtype) for shard in self.shards]


def _begin_backward(tree: SharedPasses, gradient: torch.Tensor | None) -> None:
    tree.begin_backward()


def outside_inference_mode() -> contextlib.ExitStack:
    """A context for what a runtime allocates. That lasts, and a tensor from inference mode cannot be trained."""
    stack = contextlib.ExitStack()
    if torch.is_inference_mode_enabled():
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
    return stack
