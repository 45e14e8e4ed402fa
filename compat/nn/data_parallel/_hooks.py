"""Hooks on parameters that outlast freezing, and do not keep their owner alive."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle


def weakly(method: Any) -> Callable[..., None]:
    """A hook that calls the method while its owner lives. The garbage collector cannot see through autograd's."""
    owner, function = weakref.ref(method.__self__), method.__func__  # WeakMethod is slow for a call per gradient

    def hook(*args: object) -> None:
        if (alive := owner()) is not None:
            function(alive, *args)

    return hook


def can_get_gradients(parameter: torch.Tensor) -> bool:
    """Whether the parameter is trainable, or could be made so."""
    return (parameter.is_floating_point() or parameter.is_complex()) and not parameter.is_inference()


def hook_even_if_frozen(parameter: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> RemovableHandle:
    """Call `hook` whenever a gradient was added to `.grad`. torch itself takes no hook on a frozen parameter."""
    is_trainable = parameter.requires_grad
    handle = parameter.requires_grad_(True).register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(is_trainable)
    return handle


def remove_all(handles: dict[int, RemovableHandle]) -> None:
    """Remove the hooks, and empty the dict."""
    while handles:
        handles.popitem()[1].remove()
