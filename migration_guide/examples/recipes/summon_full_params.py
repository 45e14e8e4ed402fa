"""`summon_full_params` becomes `unshard` for reading. A write to what that gathers is lost, so write to the shards."""

import contextlib

import torch
from fairscale.nn import FullyShardedDataParallel
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import distribute_tensor
from toy import ADAM, network, train


@contextlib.contextmanager
def gathered(model):
    """Give a model whole parameters to read. Under mixed precision they have the 16-bit dtype."""
    sharded = [module for module in model.modules() if isinstance(module, FSDPModule)]
    for module in sharded:
        module.unshard()
    try:
        yield
    finally:
        for module in sharded:
            module.reshard()


@contextlib.contextmanager
def editing(parameter):
    """Give the whole of a sharded parameter in full precision, and keep the changes. All ranks must make the same."""
    with torch.no_grad():
        tensor = parameter.full_tensor()
        yield tensor
        parameter.copy_(distribute_tensor(tensor, parameter.device_mesh, parameter.placements))


def before():
    model = FullyShardedDataParallel(nn.Sequential(*map(FullyShardedDataParallel, network())))
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    train(model, optimizer)
    with model.summon_full_params(volatile=True):
        largest = model[0][0].weight.max().item()
    with model.summon_full_params(), torch.no_grad():
        weight = model[1][2].weight
        weight.div_(weight.norm(dim=0))
    return largest, train(model, optimizer)


def after():
    model = network()
    for module in (*model, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    train(model, optimizer)
    with gathered(model):
        largest = model[0][0].weight.max().item()
    with editing(model[1][2].weight) as weight:
        weight.div_(weight.norm(dim=0))
    return largest, train(model, optimizer)
