"""Run a partition under torch's activation checkpointing, and tell its layers which of the two runs they are in."""

import contextvars
import functools
from enum import Enum, auto
from typing import NoReturn

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from compat._imports import mirror_fairscale
from compat._torch.tensors import write_count
from compat.nn.pipe._batches import Batch, as_batch, tensors_of


class _Run(Enum):
    FIRST = auto()
    REPEATED = auto()


_current: contextvars.ContextVar[_Run | None] = contextvars.ContextVar("pipe_run", default=None)


def is_checkpointing() -> bool:
    """Whether a Pipe is running a partition for the first time, and drops its activations."""
    return _current.get() is _Run.FIRST


def is_recomputing() -> bool:
    """Whether a Pipe is running a partition again, during the backward pass."""
    return _current.get() is _Run.REPEATED


def run_checkpointed(partition: nn.Module, batch: Batch, device: torch.device, name: str) -> Batch:
    """The partition's output. `name` is what errors call the partition."""
    is_single, next_run = isinstance(batch, torch.Tensor), _Run.FIRST

    def run(_: torch.Tensor, *tensors: torch.Tensor) -> Batch:
        nonlocal next_run
        token, next_run = _current.set(next_run), _Run.REPEATED
        try:
            return as_batch(partition(tensors[0] if is_single else tensors), f"The output of {name}")
        finally:
            _current.reset(token)

    inputs = tensors_of(batch)
    counts = [write_count(tensor) for tensor in inputs]
    on_device = torch.empty(0, device=device)  # torch rewinds the random numbers of its arguments' devices
    with set_checkpoint_early_stop(False):  # the last layers may count their runs, as batch norms do
        output = checkpoint(run, on_device, *inputs, use_reentrant=False)
    if changed := [tensor for tensor, count in zip(inputs, counts, strict=True) if write_count(tensor) != count]:
        refuse = functools.partial(_refuse_to_recompute, name, any(tensor.requires_grad for tensor in changed))
        for tensor in tensors_of(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(refuse)
    return output


def _refuse_to_recompute(name: str, needs_gradient: bool, _: torch.Tensor) -> NoReturn:
    cause = "its input was changed in place"
    if needs_gradient:  # in the words that fairscale's users know
        cause += " (a leaf Variable that requires grad is being used in an in-place operation)"
    raise RuntimeError(
        f"Pipe cannot recompute {name}, because {cause}. "
        "Give its first layer inplace=False, choose another balance, or pass checkpoint='never'."
    )


mirror_fairscale(__name__)
