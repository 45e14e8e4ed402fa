"""Both gradient scalers become `torch.amp.GradScaler`, which has the same state dict.

Under `fully_shard` and DistributedDataParallel, an overflow on one rank makes all skip the step. torch's scaler
refuses float16 gradients: keep the parameters in float32, with `torch.autocast` or a MixedPrecisionPolicy.
"""

import torch
import torch.distributed as dist
from fairscale.nn import FullyShardedDataParallel
from fairscale.optim.grad_scaler import GradScaler, ShardedGradScaler
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from toy import ADAM, loss_of, network, weights_of


def train_scaled(model, scaler):
    """Train, with an overflow in the second step that reaches only the first rank's shard of one bias."""
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    for index in range(3):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, index)).backward()
        gradient = list(model.parameters())[-1].grad
        if index == 1 and (dist.get_rank() == 0 or isinstance(model, DistributedDataParallel)):
            (gradient.to_local() if hasattr(gradient, "to_local") else gradient)[0] = torch.inf
        scaler.unscale_(optimizer)  # clip after this
        scaler.step(optimizer)
        scaler.update()
    return weights_of(model), scaler.get_scale()


def before_sharded():
    return train_scaled(FullyShardedDataParallel(network()), ShardedGradScaler())


def after_sharded():
    return train_scaled(fully_shard(network()), torch.amp.GradScaler("cpu"))  # on GPUs, "cuda"


def before_replicated():
    return train_scaled(DistributedDataParallel(network()), GradScaler())


def after_replicated():
    return train_scaled(DistributedDataParallel(network()), torch.amp.GradScaler("cpu"))
