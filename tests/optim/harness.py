"""A small model whose sizes do not divide among three ranks, and a way to run many scenarios on one set of ranks."""

import importlib
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

from compat.testing import run_ranks

WORLD_SIZE = 3


class Scenarios:
    """Functions of the rank. They share one start of the ranks, and each is reported as a test of its own."""

    def __init__(self):
        self.functions = {}
        self._finished = None
        self._crash = None

    def __call__(self, function):
        self.functions[function.__name__] = function
        return function

    def check(self, name):
        if self._finished is None:
            self._finished = False
            try:
                run_ranks(self.run_all, WORLD_SIZE)
                self._finished = True
            except AssertionError:
                self._crash = traceback.format_exc()
        if not self._finished:  # a failure leaves the ranks out of step, so find it by running each alone
            run_ranks(self.functions[name], WORLD_SIZE, timeout=30)
            if name == list(self.functions)[-1]:
                pytest.fail(f"the scenarios failed when run together:\n{self._crash}")

    def run_all(self, rank):
        self.run(self.functions, rank)

    def run(self, names, rank):
        for name in names:
            with warnings.catch_warnings():
                self.functions[name](rank)
            dist.barrier()


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.middle, self.last = nn.Linear(5, 7), nn.Linear(7, 7), nn.Linear(7, 2)
        self.gain = nn.Parameter(torch.tensor(0.9))

    def forward(self, inputs, repeats=1):
        hidden = self.first(inputs).tanh()
        for _ in range(repeats):
            hidden = self.middle(hidden).tanh()
        return self.last(hidden) * self.gain


def batch(step, rank):
    return torch.randn(4, 5, generator=torch.Generator().manual_seed(100 * step + rank))


def loss_of(model, step, rank, **options):
    return (model(batch(step, rank), **options) - 0.3).square().mean()


def whole_batch_backward(model, step, ranks=range(WORLD_SIZE)):
    """The averaged gradients, computed in one process."""
    (sum(loss_of(model, step, rank) for rank in ranks) / len(ranks)).backward()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        whole_batch_backward(model, step)
        optimizer.step()


def two_groups(model):
    return [
        {"params": (p for p in model.parameters() if p.dim() == 2), "weight_decay": 0.1},
        {"params": (p for p in model.parameters() if p.dim() != 2), "lr": 0.02},
    ]


def library(name):
    """`OSS` and `ShardedDataParallel` of "fairscale" or of "compat"."""
    return importlib.import_module(f"{name}.optim").OSS, importlib.import_module(f"{name}.nn").ShardedDataParallel


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-6)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_weights(actual, expected):
    assert_close(list(actual.parameters()), list(expected.parameters()))


def assert_same_state_dict(actual, expected):
    assert list(actual) == list(expected)
    assert actual["param_groups"] == expected["param_groups"]
    assert list(actual["state"]) == sorted(expected["state"])
    assert_close(actual["state"], expected["state"])
