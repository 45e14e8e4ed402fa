"""The link from the shards to the hidden whole parameters, which lets hooks and `inputs=` on a shard work."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from compat._torch.autograd import (
    accumulation_hooks,
    backward_pass_id,
    gradient_hooks,
    is_in_full_backward,
    pass_reaches,
)


def linked(wholes: Sequence[torch.Tensor], shards: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The whole units to compute with in one call: detached if frozen, and otherwise linked to their shards."""
    pairs = [(whole, shard) for whole, shard in zip(wholes, shards, strict=True) if shard.requires_grad]
    trainable = [whole for whole, _ in pairs]
    if pairs and torch.is_grad_enabled():
        for whole, shard in pairs:
            if not gradient_hooks(whole):  # torch keeps a whole parameter from pass to pass
                whole.register_hook(functools.partial(_run_hooks_of, shard))
        trainable = _Link.apply(pairs, *itertools.chain.from_iterable(pairs))
    stand_ins = iter(trainable)
    results = []
    for whole, shard in zip(wholes, shards, strict=True):
        results.append(next(stand_ins) if shard.requires_grad else whole.detach())
    return results


def announce_gradient(shard: torch.Tensor) -> None:
    """Run the hooks that wait for the shard's `.grad`, now that it has the averaged gradient."""
    for hook in list(accumulation_hooks(shard).values()):
        (hook.hook if isinstance(hook, _SkippedInThisPass) else hook)(shard)


class _Link(torch.autograd.Function):
    """An edge to the shards, without which `backward(inputs=shards)` would find nothing to do."""

    @staticmethod
    def forward(ctx: Any, pairs: list[tuple[torch.Tensor, torch.Tensor]], *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.pairs = pairs
        return tuple(whole.detach() for whole, _ in pairs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        results: list[torch.Tensor | None] = [None]
        for (whole, shard), gradient in zip(ctx.pairs, gradients, strict=True):
            _hide_the_edge_from_hooks(shard)
            if not shard.requires_grad:  # frozen since the forward pass, and autograd drops such a gradient
                gradient = None
            if gradient is not None and not is_in_full_backward() and _is_asked_for(shard):
                torch.autograd.backward(whole, gradient)
            results += [gradient, None]
        return tuple(results)


def _hide_the_edge_from_hooks(shard: torch.Tensor) -> None:
    """Keep autograd from calling the shard's hooks for the link, which carries no gradient."""
    before, after = gradient_hooks(shard), accumulation_hooks(shard)
    for key, hook in before.items():
        if not isinstance(hook, _SkippedForNone):
            before[key] = _SkippedForNone(hook)
    for key, hook in after.items():
        after[key] = _SkippedInThisPass(hook)


class _SkippedForNone:
    """A hook on a gradient, which is not called when there is none."""

    def __init__(self, hook: Callable[[torch.Tensor], Any]) -> None:
        self._hook = hook

    def __call__(self, gradient: torch.Tensor | None) -> Any:
        return None if gradient is None else self._hook(gradient)


class _SkippedInThisPass:
    """A hook on `.grad`, which autograd does not call in the running pass. `announce_gradient` does."""

    def __init__(self, hook: Callable[[torch.Tensor], Any]) -> None:
        self.hook: Callable[[torch.Tensor], Any] = hook.hook if isinstance(hook, _SkippedInThisPass) else hook
        self._pass = backward_pass_id()

    def __call__(self, shard: torch.Tensor) -> None:
        if backward_pass_id() != self._pass:
            self.hook(shard)


def _is_asked_for(shard: torch.Tensor) -> bool:
    try:
        return pass_reaches(shard)
    except RuntimeError as error:
        raise RuntimeError(
            "torch.autograd.grad cannot return the gradients of sharded parameters. Call backward(), and read .grad."
        ) from error


def _run_hooks_of(shard: Any, gradient: torch.Tensor | None) -> torch.Tensor | None:
    """Show the shard's hooks this rank's gradient of the whole parameter before it is averaged, as fairscale does."""
    if gradient is None or not (hooks := list(gradient_hooks(shard).values())):
        return None
    numel = shard._orig_size.numel()
    result = gradient[:numel].view(shard._orig_size)
    for hook in hooks:
        changed = hook(result)
        if changed is not None:
            result = changed
    return F.pad(result.reshape(-1), (0, gradient.numel() - numel))
