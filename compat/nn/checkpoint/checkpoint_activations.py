"""Activation checkpointing that leaves a module's identity and keys alone."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import set_checkpoint_early_stop

from compat._imports import mirror_fairscale
from compat._tables.arguments import takes_older_arguments
from compat._torch.modules import all_modules, is_batch_norm, own_buffers
from compat.nn._recomputation import run_recomputable
from compat.nn._rewinding import replace_for_now

_Module = TypeVar("_Module", bound=nn.Module)


class _Flags(threading.local):
    """What this thread is doing."""

    checkpointing = False
    recomputing = False
    disabled = False


_flags = _Flags()


def is_checkpointing() -> bool:
    """Whether this is the first run of a checkpointed module, whose activations are dropped."""
    return _flags.checkpointing


def is_recomputing() -> bool:
    """Whether this is the second run of a checkpointed module, during the backward pass."""
    return _flags.recomputing


def disable_checkpointing() -> contextlib.AbstractContextManager[None]:
    """A context in which checkpointed modules keep their activations."""
    return _flag("disabled")


@takes_older_arguments("checkpoint_wrapper")
def checkpoint_wrapper(module: _Module, offload_to_cpu: bool = False) -> _Module:
    """Make a module recompute its activations in the backward pass, and return that same module.

    With `offload_to_cpu`, the inputs that are kept for this wait on the CPU.
    """
    module.forward = _CheckpointedForward(module, bool(offload_to_cpu))
    return module


class _CheckpointedForward:
    """What stands in for a module's `forward`. A copy of the module gets one that runs the copy."""

    def __init__(self, module: nn.Module, offload: bool) -> None:
        self._module = weakref.ref(module)  # no cycle, so that a deleted model frees its memory at once
        self._offload = offload

    def __reduce__(self) -> tuple[Any, ...]:
        return _CheckpointedForward, (self._module(), self._offload)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if module is None:
            raise RuntimeError("the module of this forward method no longer exists")
        forward = type(module).forward
        if _flags.disabled or not torch.is_grad_enabled():
            return forward(module, *args, **kwargs)
        count, keywords = len(args), list(kwargs)

        def run(*values: Any) -> Any:  # torch saves only positional tensors, and has keywords of its own
            return forward(module, *values[:count], **dict(zip(keywords, values[count:], strict=True)))

        with (
            torch.autograd.graph.save_on_cpu() if self._offload else contextlib.nullcontext(),
            set_checkpoint_early_stop(False),  # code under `if is_recomputing()` can come after the last activation
        ):
            return run_recomputable(
                run,
                [*args, *kwargs.values()],
                module,
                first_run=functools.partial(_flag, "checkpointing"),
                second_run=functools.partial(_second_run, module),
            )


@contextlib.contextmanager
def _second_run(module: nn.Module) -> Iterator[None]:
    """The context of a recomputation. Batch norms have counted this batch already, so they work on copies."""
    with contextlib.ExitStack() as stack, _flag("recomputing"):
        for layer in all_modules(module):
            if is_batch_norm(layer) and layer.training and not hasattr(layer, "disable_patch_batchnorm"):
                for name, buffer in list(layer.named_buffers(recurse=False)):
                    replace_for_now(stack, own_buffers(layer), name, buffer.clone())
        yield


@contextlib.contextmanager
def _flag(name: str) -> Iterator[None]:
    before = getattr(_flags, name)
    setattr(_flags, name, True)
    try:
        yield
    finally:
        setattr(_flags, name, before)


mirror_fairscale(__name__)
