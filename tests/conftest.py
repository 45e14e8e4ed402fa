import pytest
import torch

from compat.testing import ranks
from tests.accelerator.harness import Accelerators

torch.set_num_threads(1)  # tests fork ranks, and a fork must not inherit a thread pool


def pytest_addoption(parser):
    parser.addoption("--spawn", action="store_true", help="spawn all ranks, as on macOS and on machines with a GPU")


def pytest_configure(config):
    if config.getoption("--spawn"):
        ranks._can_fork = lambda: False


@pytest.fixture(params=["simulated", "gpu"])
def accelerators(request):
    return Accelerators(are_simulated=request.param == "simulated")
