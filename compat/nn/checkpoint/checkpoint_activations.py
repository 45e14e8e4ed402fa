"""Activation checkpointing that leaves a module's identity and keys alone."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from compat._imports import mirror_fairscale
from compat._tables.arguments import takes_older_arguments
from compat._torch.modules import all_modules, is_batch_norm, own_buffers
from compat.nn._recomputation import is_in_second_run, run_recomputable
from compat.nn._rewinding import look_up, replace_for_now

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
        count, keywords, statistics = len(args), list(kwargs), _BatchNormStatistics(module)

        def run(*values: Any) -> Any:  # torch saves only positional tensors, and has keywords of its own
            return forward(module, *values[:count], **dict(zip(keywords, values[count:], strict=True)))

        with (
            torch.autograd.graph.save_on_cpu() if self._offload else contextlib.nullcontext(),
            statistics.on_copies() if is_in_second_run() else contextlib.nullcontext(),  # an outer first run counted
        ):
            return run_recomputable(
                run,
                [*args, *kwargs.values()],
                module,
                first_run=functools.partial(_flag, "checkpointing"),
                second_run=functools.partial(_second_run, statistics),
            )


class _BatchNormStatistics:
    """The buffers of a module's batch norms, as they are before a run."""

    def __init__(self, module: nn.Module) -> None:
        self._earlier: list[tuple[dict[str, Any], str, torch.Tensor | None]] = []
        for layer in all_modules(module):
            if is_batch_norm(layer) and not hasattr(layer, "disable_patch_batchnorm"):
                for name, buffer in layer.named_buffers(recurse=False):
                    copy = None if nn.parameter.is_lazy(buffer) else buffer.clone()
                    self._earlier.append((own_buffers(layer), name, copy))

    @contextlib.contextmanager
    def on_copies(self) -> Iterator[None]:
        """A context in which the batch norms compute with these values, and what they count is dropped."""
        with contextlib.ExitStack() as stack:
            for table, name, earlier in self._earlier:
                if isinstance(present := look_up(table, name), torch.Tensor):
                    values = present if earlier is None else earlier
                    replace_for_now(stack, table, name, values.to(present, copy=True))  # FSDP may have cast or moved it
            yield


@contextlib.contextmanager
def _second_run(statistics: _BatchNormStatistics) -> Iterator[None]:
    with statistics.on_copies(), _flag("recomputing"):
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
