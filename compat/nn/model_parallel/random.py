"""Named random states, so that dropout differs between the ranks inside a model parallel region and agrees outside.

The names say CUDA. The states are those of the current accelerator, or of the CPU where there is none.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from compat._collectives import current_accelerator
from compat._imports import mirror_fairscale
from compat.nn._recomputation import run_recomputable
from compat.nn.model_parallel.initialize import get_model_parallel_rank

# Both are fairscale's: the first is a key in saved states, and the second decides what a seed draws.
_MODEL_PARALLEL_RNG_TRACKER_NAME = "model-parallel-rng"
_SEED_OFFSET = 2718


def _device_type() -> str:
    return current_accelerator().type


def _random_module() -> Any:
    return torch.random if _device_type() == "cpu" else torch.get_device_module(_device_type())


def _set_cuda_rng_state(new_state: torch.Tensor, device: int | str | torch.device = -1) -> None:
    """Set a device's random state, by default the current one's. The name is fairscale's, for code that imports it."""
    if device == -1:
        _random_module().set_rng_state(new_state)
    else:
        _random_module().set_rng_state(new_state, device)


class CudaRNGStatesTracker:
    """Random states by name. Inside `fork(name)`, random numbers come from that state and advance only it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.states_: dict[str, torch.Tensor] = {}
        self.seeds_: set[int] = set()

    def get_states(self) -> dict[str, torch.Tensor]:
        return dict(self.states_)

    def set_states(self, states: dict[str, torch.Tensor]) -> None:
        self.states_ = dict(states)

    def add(self, name: str, seed: int) -> None:
        if seed in self.seeds_:
            raise ValueError(f"seed {seed} already exists. Two states with one seed would draw the same numbers.")
        if name in self.states_:
            raise ValueError(f"The random state {name!r} already exists.")
        self.states_[name] = torch.Generator(_device_type()).manual_seed(seed).get_state()
        self.seeds_.add(seed)

    @contextlib.contextmanager
    def fork(self, name: str = _MODEL_PARALLEL_RNG_TRACKER_NAME) -> Iterator[None]:
        """A context in which random numbers come from the named state."""
        if name not in self.states_:
            raise RuntimeError(
                f"The random state {name!r} is not added. Call model_parallel_cuda_manual_seed() or add() first."
            )
        random = _random_module()
        outside = random.get_rng_state()
        random.set_rng_state(self.states_[name])
        try:
            yield
        finally:
            self.states_[name] = random.get_rng_state()
            random.set_rng_state(outside)


_CUDA_RNG_STATE_TRACKER = CudaRNGStatesTracker()


def get_cuda_rng_tracker() -> CudaRNGStatesTracker:
    """The one tracker of this process."""
    return _CUDA_RNG_STATE_TRACKER


def model_parallel_cuda_manual_seed(seed: int) -> None:
    """Seed the accelerator alike on all ranks, and the state of `fork()` differently on each model parallel rank.

    The CPU's own generator is left to `torch.manual_seed`.
    """
    own_seed = seed + _SEED_OFFSET + get_model_parallel_rank()
    if _device_type() != "cpu":
        _random_module().manual_seed(seed)
    _CUDA_RNG_STATE_TRACKER.reset()
    _CUDA_RNG_STATE_TRACKER.add(_MODEL_PARALLEL_RNG_TRACKER_NAME, own_seed)


def checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    """`torch.utils.checkpoint.checkpoint`, with the tracker's states rewound for the second run."""
    owner = getattr(function, "__self__", function)
    module = owner if isinstance(owner, torch.nn.Module) else None
    second_run = functools.partial(_tracker_rewound_to, _CUDA_RNG_STATE_TRACKER.get_states())
    return run_recomputable(function, args, module, second_run=second_run)


@contextlib.contextmanager
def _tracker_rewound_to(states: dict[str, torch.Tensor]) -> Iterator[None]:
    current = _CUDA_RNG_STATE_TRACKER.get_states()
    _CUDA_RNG_STATE_TRACKER.set_states(states)
    try:
        yield
    finally:
        _CUDA_RNG_STATE_TRACKER.set_states(current)


mirror_fairscale(__name__)
