"""Training code as users write it, and faults to plant.

`python -m tests.testing.scripts FILE` records the run that recording-v1.pt holds.
"""

import sys

import torch
from torch import nn

from compat.testing import assert_same_training


def network():
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))


def with_unused_layer():
    model = network()
    model[2].unused = torch.nn.Linear(2, 2)
    return model


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=0.01)


def sharded_ddp(library, model=None):
    model = network() if model is None else model
    optimizer = library.optim.OSS(model.parameters(), torch.optim.AdamW, lr=0.01)
    return library.nn.ShardedDataParallel(model, optimizer), optimizer


def fsdp(library, model=None, **options):
    model = network() if model is None else model
    model[0] = library.nn.FullyShardedDataParallel(model[0], **options)
    model = library.nn.FullyShardedDataParallel(model, **options)
    return model, adam(model.parameters())


def step(model, optimizer, index):
    optimizer.zero_grad()
    loss = model(torch.randn(4, 5)).square().mean()
    loss.backward()
    optimizer.step()
    return loss


class Report:
    """A result that is an ordinary object."""

    def __init__(self, loss):
        self.loss = loss


def swap_moments(saved):
    for entry in saved["state"].values():
        entry["exp_avg"], entry["exp_avg_sq"] = entry["exp_avg_sq"], entry["exp_avg"]


def lose_step_count(saved):
    for entry in saved["state"].values():
        entry["step"] = torch.tensor(0.0)


def change_learning_rate(saved):
    saved["param_groups"][0]["lr"] += 1e-7  # less than the tolerance


def without_randomness(model):
    """Random numbers may change between torch's releases, and a recording has to outlast them."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(torch.arange(parameter.numel()).cos().view_as(parameter) / 2)
    return model


def recorded_build(library):
    student, teacher = without_randomness(network()), without_randomness(network())
    sharded = library.optim.OSS(teacher.parameters(), torch.optim.SGD, lr=0.05, momentum=0.9)
    return *fsdp(library, student), library.nn.ShardedDataParallel(teacher, sharded), sharded


def recorded_step(student, optimizer, teacher, sharded, index):
    batch = (torch.arange(20.0) * (1 + index + torch.distributed.get_rank() / 2)).sin().view(4, 5)
    optimizer.zero_grad()
    sharded.zero_grad()
    loss = (student(batch) - teacher(batch.flip(0) + 0.7)).square().mean()
    loss.backward()
    optimizer.step()
    sharded.step()
    return loss


def check_recorded(path):
    assert_same_training(recorded_build, recorded_step, steps=2, record=path)


if __name__ == "__main__":
    check_recorded(sys.argv[1])
