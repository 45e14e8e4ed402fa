import signal

import pytest
import torch

from compat._torch.accelerator import hide_accelerator
from compat.testing import ranks
from tests.accelerator.harness import Accelerators

torch.set_num_threads(1)  # tests fork ranks, and a fork must not inherit a thread pool


def pytest_addoption(parser):
    parser.addoption("--spawn", action="store_true", help="spawn all ranks, as on macOS and on machines with a GPU")


@pytest.fixture(scope="session", autouse=True)
def on_the_cpu(request):
    """Tests compute on the CPU whatever the machine has. Those that want more start ranks, as `accelerators` does."""
    if request.config.getoption("--spawn") or not ranks._can_fork():
        ranks._can_fork = lambda: False
    hide_accelerator()


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_interrupts():
    """A script's background job starts with SIGINT ignored, and so would every process that a test interrupts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["simulated", "gpu"])
def accelerators(request):
    return Accelerators(are_simulated=request.param == "simulated")
