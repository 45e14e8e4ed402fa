"""The tensors that enter and leave a wrapper.

`fully_shard` hooks them to learn when a backward pass reaches and leaves a module. Left to itself it copies the
containers around them and forbids in-place changes, and models written for fairscale rely on both. So it is handed
bare tensors, and the model gets its own containers.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from compat._torch.autograd import gradient_hooks, keeping_version
from compat._torch.tensors import base_of, write_count
from compat.nn._containers import map_tensors, tensors_in


class _Alias(torch.autograd.Function):
    """The same memory under a new autograd node. Unlike a view, it can be changed in place and keeps its hooks."""

    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return gradients


def _standing_in(original: torch.Tensor, stand_in: torch.Tensor) -> torch.Tensor:
    """Let the stand-in share the original's attributes, because models hang sizes and losses on their tensors."""
    if type(stand_in) is type(original):
        stand_in.__dict__ = original.__dict__
    return stand_in


def _watch_whole_gradient(original: torch.Tensor, stand_in: torch.Tensor) -> None:
    """Move the model's hooks and `retain_grad()` to the original, whose gradient includes its uses outside the call."""
    hooks = gradient_hooks(stand_in)
    for key, hook in hooks.items():
        original.register_hook(functools.partial(_call_unless_removed, hook, hooks, key))
        hooks[key] = lambda gradient: None  # the model's handle removes this entry
    if stand_in.retains_grad:
        original.retain_grad()
        original.register_hook(_RetainedGradient(stand_in))


def _call_unless_removed(hook: Callable[..., Any], hooks: dict[int, Any], key: int, gradient: torch.Tensor) -> Any:
    return hook(gradient) if key in hooks else None


class _RetainedGradient:
    """A hook on an input, which keeps the sum of its gradients in the `.grad` of its stand-in."""

    def __init__(self, stand_in: torch.Tensor) -> None:
        self._stand_in = weakref.ref(stand_in)  # its graph holds this hook
        self._total: torch.Tensor | None = None

    def __call__(self, gradient: torch.Tensor | None) -> None:
        stand_in = self._stand_in()
        if stand_in is not None and gradient is not None:
            self._total = gradient if self._total is None else self._total + gradient
            stand_in.grad = self._total.clone()


def tensors_with_gradients(value: Any) -> list[torch.Tensor]:
    """The tensors in a value through which a backward pass can go."""
    return [tensor for tensor in tensors_in(value) if tensor.requires_grad] if torch.is_grad_enabled() else []


def computed_tensors(output: Any, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors of an output through which a backward pass enters the module."""
    given = set(map(id, inputs))
    results = tensors_with_gradients(output)
    return [tensor for tensor in results if tensor.grad_fn is not None and id(tensor) not in given]


def call_with_hooked_inputs(
    function: Callable[..., Any],
    arguments: tuple[tuple[Any, ...], dict[str, Any]],
    inputs: Sequence[torch.Tensor],
    hooked: Sequence[torch.Tensor],
) -> Any:
    """Call `function` with `hooked` standing in for `inputs`, and leave the arguments as a direct call would."""
    if not inputs:
        return function(*arguments[0], **arguments[1])
    stand_ins = list(map(_standing_in, inputs, _Alias.apply(*hooked)))
    counts = [write_count(tensor) for tensor in stand_ins]
    args, kwargs = _substitute(arguments, inputs, stand_ins)
    try:
        output = function(*args, **kwargs)
    finally:
        _substitute((args, kwargs), stand_ins, inputs)
    for original, stand_in, count in zip(inputs, stand_ins, counts, strict=True):
        if write_count(stand_in) == count:
            _watch_whole_gradient(original, stand_in)
        elif stand_in.grad_fn is not None and not original.is_leaf:
            with keeping_version(original):
                original.copy_(stand_in)  # the values are there already; autograd learns how they came about
    return output


def detach_from_units(output: Any, units: Sequence[torch.Tensor]) -> tuple[Any, list[torch.Tensor]]:
    """Make outputs safe to keep: a view of a unit loses its memory, and any view loses its hooks when changed.

    The bases of the replaced views come back too. A loss on a view that the module has kept enters through them.
    """
    bases = []

    def make_safe(tensor: torch.Tensor) -> torch.Tensor:
        if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested:
            return tensor
        if any(tensor.untyped_storage() is unit.untyped_storage() for unit in units):
            return tensor.clone()
        base = base_of(tensor)
        if base is None or not tensor.requires_grad:
            return tensor
        bases.append(base)
        return _standing_in(tensor, _Alias.apply(tensor)[0])

    return map_tensors(output, make_safe, in_place=True), bases


def cast_floats(arguments: Any, sources: Sequence[torch.dtype], target: torch.dtype) -> Any:
    """Cast the tensors that fairscale casts, which leaves dataclasses and packed sequences alone."""

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(target) if tensor.dtype in sources else tensor

    return map_tensors(arguments, cast, enters=_is_plain_container)


def _is_plain_container(value: Any) -> bool:
    return isinstance(value, tuple | list | dict | set) and not isinstance(value, PackedSequence)


def _substitute(value: Any, old: Sequence[torch.Tensor], new: Sequence[torch.Tensor]) -> Any:
    """The value with each of the `old` tensors replaced. Its mutable containers are changed in place."""
    replacements = {id(tensor): replacement for tensor, replacement in zip(old, new, strict=True)}
    return map_tensors(value, lambda tensor: replacements.get(id(tensor), tensor), in_place=True)
