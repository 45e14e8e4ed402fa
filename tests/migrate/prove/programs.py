"""Training loops for `forked.prove`. recording-v1.zip holds fairscale's run of `recorded`. Never record it again."""

import itertools

import torch
import torch.distributed as dist

from tests.testing.scripts import fsdp, network, without_randomness


def batch(index):
    return (torch.arange(20.0) * (1 + index + dist.get_rank() / 2)).sin().view(4, 5)


def train(model, optimizer, *, steps=None, data=batch, before_step=None):
    for index in itertools.islice(itertools.count(), steps):
        optimizer.zero_grad()
        model(data(index)).square().mean().backward()
        if before_step is not None:
            before_step(index)
        optimizer.step()


def fixed_network():
    return without_randomness(network())


def recorded(library):
    train(*fsdp(library, fixed_network()))
