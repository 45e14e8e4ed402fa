"""Run a partition under torch's activation checkpointing, and tell its layers which of the two runs they are in."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NoReturn

import torch
from torch import nn

from compat._imports import mirror_fairscale
from compat._torch.tensors import write_count
from compat.nn._containers import tensors_in
from compat.nn._recomputation import run_recomputable
from compat.nn.pipe._batches import Batch, tensors_of
from compat.nn.pipe._partition import run_partition
from compat.nn.pipe.skip.tracker import Skips


class _Phase(Enum):
    """Which of a checkpointed partition's runs is under way."""

    FIRST = auto()
    REPEATED = auto()


_current: contextvars.ContextVar[_Phase | None] = contextvars.ContextVar("pipe_phase", default=None)
_rewinding = threading.RLock()


def is_checkpointing() -> bool:
    """Whether a Pipe is running a partition for the first time, and drops its activations."""
    return _current.get() is _Phase.FIRST


def is_recomputing() -> bool:
    """Whether a Pipe is running a partition again, during the backward pass."""
    return _current.get() is _Phase.REPEATED


def run_checkpointed(
    partition: nn.Module, batch: Batch, skips: Skips, device: torch.device, name: str
) -> tuple[Batch, Skips]:
    """What `run_partition` returns, without the activations on the way there."""
    is_single, skip_names = isinstance(batch, torch.Tensor), list(skips)
    batch_length = len(tensors_of(batch))
    states = {source: _random_state(source) for source in (torch.device("cpu"), device)}

    def run(*values: Any) -> tuple[Batch, Skips]:
        arriving = dict(zip(skip_names, values[batch_length:], strict=True))
        return run_partition(partition, values[0] if is_single else values[:batch_length], arriving, name)

    inputs = [*tensors_of(batch), *skips.values()]
    counts = {tensor: write_count(tensor) for tensor in inputs if isinstance(tensor, torch.Tensor)}
    output, stashed = run_recomputable(
        run,
        inputs,
        partition,
        first_run=functools.partial(_marked, _Phase.FIRST),
        second_run=functools.partial(_repeating, states),
        rewinds_generators=False,
    )
    if changed := [tensor for tensor, count in counts.items() if write_count(tensor) != count]:
        refuse = functools.partial(_refuse_to_recompute, name, any(tensor.requires_grad for tensor in changed))
        for tensor in tensors_in([output, stashed]):
            if tensor.grad_fn is not None:
                tensor.register_hook(refuse)
    return output, stashed


@contextlib.contextmanager
def _marked(phase: _Phase) -> Iterator[None]:
    token = _current.set(phase)
    try:
        yield
    finally:
        _current.reset(token)


@contextlib.contextmanager
def _repeating(states: dict[torch.device, torch.Tensor]) -> Iterator[None]:
    """Draw the first run's random numbers again. Each device has a backward thread, and they share the CPU's generator.

    torch's own rewinding takes no lock, so two partitions would disturb each other.
    """
    with _rewinding, _marked(_Phase.REPEATED):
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
