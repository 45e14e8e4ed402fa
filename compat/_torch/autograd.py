"""The autograd engine, and the hooks on tensors."""

from collections.abc import Callable
from typing import Any

import torch


def call_after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, have `callback` run when the pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_in_full_backward() -> bool:
    """Whether the running pass accumulates into all leaves, unlike `autograd.grad` or `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()


def pass_keeps_graph() -> bool:
    """Whether the running pass was started with `retain_graph`, so that another may follow."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def gradient_hooks(tensor: torch.Tensor) -> dict[int, Callable[..., Any]]:
    """The live table of `Tensor.register_hook`."""
    return tensor._backward_hooks or {}


def accumulation_hooks(tensor: torch.Tensor) -> dict[int, Callable[..., Any]]:
    """The live table of `Tensor.register_post_accumulate_grad_hook`."""
    return tensor._post_accumulate_grad_hooks or {}


def backward_pass_id() -> int:
    return torch._C._current_graph_task_id()


def pass_reaches(leaf: torch.Tensor) -> bool:
    """Whether the running backward pass will add to the leaf's `.grad`. Raises if `autograd.grad` asks for the leaf."""
    return torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(leaf).node)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def keeping_version(tensor: torch.Tensor) -> Any:
    """A context in which autograd does not count writes to `tensor` as changes."""
    return torch.autograd._unsafe_preserve_version_counter(tensor)


def stop_profiling_torchscript() -> None:
    """From now on, let each scripted function keep one plan, and so save the same tensors in every call.

    Otherwise it is profiled for each new kind of input, and rewritten in the next such call. That call may come from
    anywhere in the program, so a context around the checkpointed code would not be enough.
    """
    torch._C._jit_set_profiling_mode(False)
