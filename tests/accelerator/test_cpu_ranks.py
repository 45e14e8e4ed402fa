"""CPU ranks stay on the CPU on a machine that has an accelerator."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard

from compat.nn import FullyShardedDataParallel as FSDP
from compat.optim.grad_scaler import ShardedGradScaler
from compat.testing import ranks, run_ranks
from tests.accelerator import build, simulation

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not build.has_compiler(), reason="needs a C++ compiler")]


class OnMachineWithAccelerator:
    """A function that gives a spawned rank the simulated accelerator as it arrives there."""

    def __init__(self, function):
        self._function = function

    def __reduce__(self):
        return with_simulation, (self._function,)


def with_simulation(function):
    simulation.install()
    return function


def chosen_devices(rank):
    offloaded, native = FSDP(torch.nn.Linear(2, 2), cpu_offload=True), fully_shard(torch.nn.Linear(2, 2))
    scaler = ShardedGradScaler()
    output = offloaded(torch.ones(2, device=offloaded.compute_device))
    scaler.scale(output.sum()).backward()
    return torch.accelerator.is_available(), {output.device.type, native.weight.device.type, scaler._device}


def is_visible(rank):
    return torch.accelerator.is_available()


def test_the_default_backend_hides_it_and_one_that_names_devices_does_not(monkeypatch):
    build.built_extension()
    monkeypatch.setattr(ranks, "_can_fork", lambda: False)
    assert run_ranks(OnMachineWithAccelerator(chosen_devices), 2) == [(False, {"cpu"})] * 2
    assert run_ranks(OnMachineWithAccelerator(is_visible), 1, backend="cpu:gloo") == [True]
