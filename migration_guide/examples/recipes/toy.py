"""The small model and the loop that the recipes share. They run on two CPU ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

ADAM = {"lr": 0.01, "eps": 1e-3}


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)) for _ in range(2)))


def batch(index, rank=None):
    """Each rank's own data for a step, or that of the given rank."""
    seed = 100 * index + (dist.get_rank() if rank is None else rank)
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(seed))


def loss_of(model, index):
    return model(batch(index)).square().mean()


def train(model, optimizer, steps=range(2)):
    for index in steps:
        optimizer.zero_grad()
        loss_of(model, index).backward()
        optimizer.step()
    return weights_of(model)


def weights_of(model):
    """A copy of the whole weights and buffers, under the plain model's names."""
    return {name.removeprefix("module."): whole(value) for name, value in model.state_dict().items()}


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()
