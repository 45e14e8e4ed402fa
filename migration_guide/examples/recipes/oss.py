"""OSS and ShardedDataParallel become ZeroRedundancyOptimizer and DistributedDataParallel.

ZeroRedundancyOptimizer needs parameters of one dtype, and lists, not generators, in its groups. Every rank keeps all
gradients: to shard those too, see fsdp.py. Pass `find_unused_parameters=True` if some parameters get no gradient.
"""

import torch
import torch.distributed as dist
from fairscale.nn import ShardedDataParallel
from fairscale.optim import OSS
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from toy import ADAM, loss_of, network, train, weights_of


class PassingOn(DistributedDataParallel):
    """ShardedDataParallel answers for its model's attributes. torch's wrapper needs `.module`, or else this."""

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)


def before():
    model = network()
    optimizer = OSS(model.parameters(), optim=torch.optim.AdamW, **ADAM)
    model = ShardedDataParallel(model, optimizer)
    for index in (0, 2):
        optimizer.zero_grad()
        with model.no_sync():
            loss_of(model, index).backward()
        loss_of(model, index + 1).backward()
        norm = optimizer.clip_grad_norm(0.1)
        optimizer.step()
    optimizer.consolidate_state_dict(recipient_rank=0)
    state = optimizer.state_dict()["state"] if dist.get_rank() == 0 else None
    return weights_of(model), norm, state


def after():
    model = DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), optimizer_class=torch.optim.AdamW, **ADAM)
    for index in (0, 2):
        optimizer.zero_grad()
        with model.no_sync():  # here the forward pass has to be inside
            loss_of(model, index).backward()
        loss_of(model, index + 1).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    optimizer.consolidate_state_dict(to=0)
    state = optimizer.state_dict()["state"] if dist.get_rank() == 0 else None
    return weights_of(model), norm, state


def before_unfreezing():
    model = network()
    model[0].requires_grad_(False)
    optimizer = OSS(model.parameters(), optim=torch.optim.AdamW, **ADAM)
    wrapper = ShardedDataParallel(model, optimizer)
    train(wrapper, optimizer)
    model.requires_grad_(True)
    wrapper.refresh_trainable()
    return train(wrapper, optimizer)


def after_unfreezing():
    model = network()
    model[0].requires_grad_(False)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), optimizer_class=torch.optim.AdamW, **ADAM)
    train(DistributedDataParallel(model), optimizer)
    model.requires_grad_(True)
    return train(DistributedDataParallel(model), optimizer)  # the old wrapper would never average the first block


def before_by_hand():
    model = network()
    model.register_buffer("count", torch.zeros(1))
    optimizer = OSS(model.parameters(), optim=torch.optim.AdamW, **ADAM)
    model = ShardedDataParallel(model, optimizer)
    output = loss_of(model, 0)
    with model.no_sync():
        output.backward()
    model.reduce()
    optimizer.step()
    model.count.add_(1 + dist.get_rank())
    model.sync_buffers(blocking=True)
    updated_here = optimizer.partition_parameters()[dist.get_rank()][0]["params"]
    return weights_of(model), all(parameter in optimizer.optim.state for parameter in updated_here)


def after_by_hand():
    model = network()
    model.register_buffer("count", torch.zeros(1))
    model = PassingOn(model)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), optimizer_class=torch.optim.AdamW, **ADAM)
    with model.no_sync():
        loss_of(model, 0).backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad.div_(dist.get_world_size()))
    optimizer.step()
    model.count.add_(1 + dist.get_rank())
    for buffer in model.buffers():
        dist.broadcast(buffer, src=0)
    updated_here = optimizer.optim.param_groups[0]["params"]  # the ranks divide them in another way
    return weights_of(model), all(parameter in optimizer.optim.state for parameter in updated_here)
