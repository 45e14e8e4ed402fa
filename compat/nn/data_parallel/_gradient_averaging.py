"""Drive a DistributedDataParallel from the backward pass, as ShardedDataParallel's contract demands.

DDP decides in its forward pass which gradients it will wait for, and fails when the guess is wrong: with a parameter
that is used outside `forward`, two backward passes, or `no_sync` around the backward pass alone. So here DDP holds the
parameters but does not run the model. A backward pass starts it, its buckets overlap with the rest of the pass as
usual, and at the end it is told about the parameters that got no gradient.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from compat._torch.autograd import call_after_backward, gradient_hooks_paused, is_in_backward, is_in_full_backward
from compat._torch.distributed import average_whole_buckets, detach_from_parameters
from compat._torch.modules import own_parameters


@dataclass
class _Pass:
    """What is known about the backward pass in progress. Parameters are given by their `id`."""

    end_is_awaited: bool = False
    has_begun: bool = False
    ddp_is_running: bool = False
    accumulated: set[int] = field(default_factory=set)
    seen_by_ddp: set[int] = field(default_factory=set)


class GradientAverager:
    """Averages the gradients of `parameters()` in each backward pass for which `is_wanted` holds.

    That function is told whether the pass has come through outputs that were given to `watch`.
    """

    def __init__(
        self,
        module: nn.Module,
        parameters: Callable[[], list[torch.Tensor]],
        is_wanted: Callable[[bool], bool],
        group: Any,
        as_float16: bool,
    ) -> None:
        self._module, self._parameters, self._is_wanted = module, parameters, is_wanted
        self._group, self._as_float16 = group, as_float16
        self.ddp: DistributedDataParallel | None = None
        self._pass = _Pass()
        self._hooks: list[RemovableHandle] = []
        weakref.finalize(self, _remove_all, self._hooks)
        self._rebuild()
        _averagers.add(self)

    def refresh(self) -> None:
        """Follow changes of the parameters, and recover from a backward pass that raised. Does not communicate."""
        if not is_in_backward():
            if self._pass.ddp_is_running or self._is_outdated():
                self._rebuild()
            self._pass = _Pass()

    def watch(self, outputs: Iterable[torch.Tensor]) -> None:
        """Reentrant checkpointing nests backward passes. The one that reaches the model's outputs ends last."""
        for output in outputs:
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(_weakly(self._at_output))

    def average_now(self) -> None:
        self.refresh()
        self._average_the_rest()

    def _is_outdated(self) -> bool:
        # DDP remembers what `no_sync` passes used, and raises if one of those gradients has been cleared since.
        has_lost_gradient = any(self._trainable[key].grad is None for key in self._accumulated_locally)
        return has_lost_gradient or self._built_for != _describe(self._parameters())

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _rebuild(self) -> None:
        _remove_all(self._hooks)
        if self.ddp is not None:
            detach_from_parameters(self.ddp)
        self.ddp, self._pass = None, _Pass()
        parameters = self._parameters()
        self._built_for = _describe(parameters)
        self._trainable = {id(p): p for p in parameters if p.requires_grad}
        self._accumulated_locally: set[int] = set()
        for parameter in parameters:
            if (parameter.is_floating_point() or parameter.is_complex()) and not parameter.is_inference():
                self._hooks.append(_hook_even_if_frozen(parameter, _weakly(self._after_accumulation)))
        if not self._trainable:
            return
        holder = _Holder(list(self._trainable.values()), self._module)
        for key, parameter in self._trainable.items():  # before DDP adds its hooks, so that these run first
            self._hooks.append(get_gradient_edge(parameter).node.register_hook(_weakly(self._before_ddp_hook, key)))
        self.ddp = DistributedDataParallel(
            holder,
            process_group=self._group,
            init_sync=False,
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
        )
        if self._as_float16:
            self.ddp.register_comm_hook(self._group, fp16_compress_hook)
        else:
            average_whole_buckets(self.ddp)

    def _at_output(self, *_: object) -> None:
        self._await_end()
        if is_in_full_backward():  # even if no parameter gets a gradient here, one may on another rank
            self._joins_pass()

    def _await_end(self) -> None:
        if not self._pass.end_is_awaited:
            self._pass.end_is_awaited = True
            call_after_backward(self._end)

    def _joins_pass(self) -> bool:
        if not self._pass.has_begun and self._is_wanted(self._pass.end_is_awaited):
            # The work waits for the end of the pass in two cases. Hooks cannot be replaced while they run. And the
            # buckets of two models would interleave differently on ranks that use different parameters.
            must_wait = self._is_outdated() or any(other._pass.has_begun for other in _averagers)
            self._pass.has_begun = True
            self._await_end()
            if not must_wait:
                self._start_ddp()
        return self._pass.has_begun

    def _after_accumulation(self, parameter: torch.Tensor) -> None:
        """Unlike DDP's hook, this one also survives a cast and works for a parameter that was frozen."""
        if self._pass.has_begun or self._joins_pass():
            self._pass.accumulated.add(id(parameter))

    def _before_ddp_hook(self, key: int, *_: object) -> None:
        if not self._pass.has_begun:
            self._joins_pass()
        if not self._pass.ddp_is_running:
            self._accumulated_locally.add(key)
        elif key not in self._pass.seen_by_ddp:
            self._pass.seen_by_ddp.add(key)
        else:
            raise RuntimeError(
                "A parameter got a second gradient in one backward pass, after the first had been sent. This happens "
                "when reentrant activation checkpointing runs a layer twice. Pass `use_reentrant=False`."
            )

    def _end(self) -> None:
        if self._pass.has_begun:
            if not self._pass.ddp_is_running and self._is_outdated():
                self._rebuild()
            lost_hooks = self._pass.ddp_is_running and not self._pass.accumulated <= self._pass.seen_by_ddp
            self._average_the_rest()
            if lost_hooks:  # to a cast there and back, which costs only the overlap
                self._built_for = []
        self._pass = _Pass()

    def _start_ddp(self) -> None:
        if self.ddp is not None:
            self._pass.has_begun = self._pass.ddp_is_running = True
            with torch.enable_grad():
                self.ddp()

    def _average_the_rest(self) -> None:
        if self.ddp is None:
            return
        if not self._pass.ddp_is_running:
            self._start_ddp()
        self.ddp.module.report([p for key, p in self._trainable.items() if key not in self._pass.seen_by_ddp])
        self._accumulated_locally.clear()
        self._pass = _Pass()


_averagers: weakref.WeakSet[GradientAverager] = weakref.WeakSet()


class _Touch(torch.autograd.Function):
    """A scalar whose backward pass reaches the inputs, and leaves their gradients as they are."""

    @staticmethod
    def forward(ctx: Any, *inputs: torch.Tensor) -> torch.Tensor:
        return torch.zeros((), device=inputs[0].device)

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class _Holder(nn.Module):
    """What DDP wraps: the parameters, with an output that seems to use them all."""

    def __init__(self, parameters: list[torch.Tensor], model: nn.Module) -> None:
        super().__init__()
        self._touches = {id(p): _Touch.apply(p) for p in parameters}
        self._output = _Touch.apply(*parameters)
        # DDP expects a sparse gradient only from a module that it can see.
        embeddings = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse]
        self.sparse = nn.ModuleList(m for m in embeddings if id(m.weight) in self._touches)
        sparse_weights = {id(embedding.weight) for embedding in embeddings}
        # DDP fills its buckets from last to first, which should be the order of the backward pass.
        place = {id(p): index for index, p in enumerate(model.parameters())}
        dense = sorted((p for p in parameters if id(p) not in sparse_weights), key=lambda p: place.get(id(p), -1))
        # An unused parameter keeps DDP from advising the user to change an option that is not theirs.
        for index, tensor in enumerate([*dense, parameters[-1].new_zeros(1).requires_grad_()]):
            own_parameters(self)[str(index)] = tensor

    def forward(self) -> torch.Tensor:
        return self._output

    def report(self, parameters: list[torch.Tensor]) -> None:
        """Tell DDP that these parameters' gradients, if they have any, are final."""
        if parameters:
            with gradient_hooks_paused(parameters):  # they would be called with None
                torch.autograd.backward([self._touches[id(p)] for p in parameters], retain_graph=True)


def _describe(parameters: list[torch.Tensor]) -> list[tuple[object, ...]]:
    return [(id(p), p.requires_grad, p.dtype, p.device, p.shape, p.stride()) for p in parameters]


def _hook_even_if_frozen(parameter: torch.Tensor, hook: Callable[..., None]) -> RemovableHandle:
    is_trainable = parameter.requires_grad
    handle = parameter.requires_grad_(True).register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(is_trainable)
    return handle


def _weakly(method: Any, *leading: object) -> Callable[..., None]:
    """The garbage collector cannot see through autograd's hooks, so they must not keep their owner alive."""
    owner, function = weakref.ref(method.__self__), method.__func__  # WeakMethod is slow for a call per gradient

    def hook(*args: object) -> None:
        if (alive := owner()) is not None:
            function(alive, *leading, *args)

    return hook


def _remove_all(hooks: list[RemovableHandle]) -> None:
    while hooks:
        hooks.pop().remove()
