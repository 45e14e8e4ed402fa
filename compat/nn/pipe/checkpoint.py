"""Run a partition under torch's activation checkpointing, and tell its layers which of the two runs they are in."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Iterator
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
_rewinding = threading.RLock()


def is_checkpointing() -> bool:
    """Whether a Pipe is running a partition for the first time, and drops its activations."""
    return _current.get() is _Run.FIRST


def is_recomputing() -> bool:
    """Whether a Pipe is running a partition again, during the backward pass."""
    return _current.get() is _Run.REPEATED


def run_checkpointed(partition: nn.Module, batch: Batch, device: torch.device, name: str) -> Batch:
    """The partition's output. `name` is what errors call the partition."""
    is_single, has_run = isinstance(batch, torch.Tensor), False
    states = {source: _random_state(source) for source in (torch.device("cpu"), device)}

    def run(*tensors: torch.Tensor) -> Batch:
        nonlocal has_run
        with _repeating(states) if has_run else _marked(_Run.FIRST):
            has_run = True
            return as_batch(partition(tensors[0] if is_single else tensors), f"The output of {name}")

    inputs = tensors_of(batch)
    counts = [write_count(tensor) for tensor in inputs]
    with set_checkpoint_early_stop(False):  # the last layers may count their runs, as batch norms do
        output = checkpoint(run, *inputs, use_reentrant=False, preserve_rng_state=False)
    if changed := [tensor for tensor, count in zip(inputs, counts, strict=True) if write_count(tensor) != count]:
        refuse = functools.partial(_refuse_to_recompute, name, any(tensor.requires_grad for tensor in changed))
        for tensor in tensors_of(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(refuse)
    return output


@contextlib.contextmanager
def _marked(run: _Run) -> Iterator[None]:
    token = _current.set(run)
    try:
        yield
    finally:
        _current.reset(token)


@contextlib.contextmanager
def _repeating(states: dict[torch.device, torch.Tensor]) -> Iterator[None]:
    """Draw the first run's random numbers again. Each device has a backward thread, and they share the CPU's generator.

    torch's own rewinding takes no lock, so two partitions would disturb each other.
    """
    with _rewinding, _marked(_Run.REPEATED):
        present = {source: _random_state(source) for source in states}
        _set_random_states(states)
        try:
            yield
        finally:
            _set_random_states(present)


def _random_state(device: torch.device) -> torch.Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def _set_random_states(states: dict[torch.device, torch.Tensor]) -> None:
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)


def _refuse_to_recompute(name: str, needs_gradient: bool, _: torch.Tensor) -> NoReturn:
    cause = "its input was changed in place"
    if needs_gradient:  # in the words that fairscale's users know
        cause += " (a leaf Variable that requires grad is being used in an in-place operation)"
    raise RuntimeError(
        f"Pipe cannot recompute {name}, because {cause}. "
        "Give its first layer inplace=False, choose another balance, or pass checkpoint='never'."
    )


mirror_fairscale(__name__)
