"""Run a function on ranks that each have an accelerator: a simulated one, or a GPU."""

import functools
import multiprocessing
import os
import pickle
import tempfile
import unittest
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import pytest
import torch
import torch.distributed as dist

from compat.testing import _processes, ranks, run_ranks
from tests.accelerator import build, simulation


@dataclass(frozen=True)
class Accelerators:
    """The `accelerators` fixture. A test that asks for it runs once on the simulation, and once on GPUs."""

    are_simulated: bool

    def run(self, function, world_size=2, *, selects_device=True, timeout=120):
        """Call `function(rank, device)` on each rank, and return the results.

        The process group takes no CPU tensor. Without `selects_device`, every rank's current device stays the first.
        """
        work = functools.partial(_on_own_device, function, selects_device)
        if not self.are_simulated:
            if torch.cuda.device_count() < world_size:
                pytest.skip(f"needs a GPU for each of {world_size} ranks")
            return run_ranks(work, world_size, backend="nccl", timeout=timeout)
        if not build.has_compiler():
            pytest.skip("the simulated accelerator needs a C++ compiler")
        build.built_extension()
        with tempfile.TemporaryDirectory() as folder:
            work = functools.partial(_in_simulation, work, Path(folder, "store"))
            start = functools.partial(run_ranks, work, world_size, backend="cpu:gloo", timeout=timeout)
            if not ranks._can_fork():
                return start()
            return pickle.loads(_untouched_process().submit(_call, cloudpickle.dumps(start)).result())


@functools.cache
def _untouched_process():
    """A process to fork from. Autograd counts the devices in its first backward pass, and a fork keeps that count."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _processes.lead_family, (os.getpid(),))


def _call(pickled):
    try:
        return pickle.dumps(pickle.loads(pickled)())
    except pytest.skip.Exception as skip:  # it cannot be pickled
        raise unittest.SkipTest(skip.msg) from None


def _in_simulation(work, store, rank):
    """The simulation cannot be turned off again, so only a rank may install it."""
    world_size = dist.get_world_size()
    dist.barrier()
    dist.destroy_process_group()
    simulation.install()
    dist.init_process_group(simulation.BACKEND, init_method=store.as_uri(), rank=rank, world_size=world_size)
    return work(rank)


def _on_own_device(function, selects_device, rank):
    torch.accelerator.set_device_index(rank if selects_device else 0)
    return function(rank, torch.device(torch.accelerator.current_accelerator().type, rank))
