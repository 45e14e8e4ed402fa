"""Activation checkpointing that leaves a module's identity and keys alone."""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from compat._imports import mirror_fairscale
from compat._tables.arguments import takes_older_arguments
from compat._torch.modules import is_batch_norm, own_buffers
from compat._torch.tensors import write_count
from compat.checkpoint.errors import listing

_Module = TypeVar("_Module", bound=nn.Module)


class _Flags(threading.local):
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

        updated: set[str] = set()
        with (
            torch.autograd.graph.save_on_cpu() if self._offload else contextlib.nullcontext(),
            set_checkpoint_early_stop(False),  # code under `if is_recomputing()` can come after the last activation
        ):
            return checkpoint(
                run,
                *args,
                *kwargs.values(),
                use_reentrant=False,
                context_fn=lambda: (_first_run(module, updated), _Recomputation(module, updated)),
            )


@contextlib.contextmanager
def _first_run(module: nn.Module, updated: set[str]) -> Iterator[None]:
    with _flag("checkpointing"), _noting_updates(module, updated):
        yield


class _Recomputation:
    """The context of the second run. Batch norms have counted this batch already, so they work on copies.

    A class, because torch enters it again for each backward pass over a retained graph.
    """

    def __init__(self, module: nn.Module, updated_at_first: set[str]) -> None:
        self._module, self._updated_at_first = module, updated_at_first
        self._updated: set[str] = set()
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> None:
        self._stack.enter_context(_flag("recomputing"))
        if self._updated_at_first:
            self._stack.enter_context(_noting_updates(self._module, self._updated))
        for layer in self._module.modules():
            if is_batch_norm(layer) and layer.training and not hasattr(layer, "disable_patch_batchnorm"):
                for name, buffer in list(layer.named_buffers(recurse=False)):
                    self._stack.callback(setattr, layer, name, buffer)
                    setattr(layer, name, buffer.clone())

    def __exit__(self, *failure: object) -> None:
        self._stack.close()
        if twice := listing(sorted(self._updated & self._updated_at_first)):
            warnings.warn(
                f"{twice}: updated in both runs of a checkpointed module, so twice in each step. To update once, "
                "test `is_recomputing()`. Unlike in fairscale, `torch.is_grad_enabled()` holds in both runs.",
                stacklevel=2,
            )


@contextlib.contextmanager
def _noting_updates(module: nn.Module, updated: set[str]) -> Iterator[None]:
    """Collect the buffers that are changed in place, other than those of batch norms."""
    counts = [
        (f"{type(layer).__name__}.{name}", buffer, write_count(buffer))
        for layer in module.modules()
        if layer.training and not is_batch_norm(layer)
        for name, buffer in own_buffers(layer).items()
        if buffer is not None
    ]
    yield
    updated.update(name for name, buffer, count in counts if write_count(buffer) != count)


@contextlib.contextmanager
def _flag(name: str) -> Iterator[None]:
    before = getattr(_flags, name)
    setattr(_flags, name, True)
    try:
        yield
    finally:
        setattr(_flags, name, before)


mirror_fairscale(__name__)
