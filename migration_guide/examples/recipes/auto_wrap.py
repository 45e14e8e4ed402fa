"""`wrap` and `auto_wrap` become calls of `fully_shard`, innermost first, and `enable_wrap` their shared arguments.

Which modules are sharded on their own changes memory and speed, and not the numbers.
"""

import functools

import torch
from fairscale.nn import FullyShardedDataParallel
from fairscale.nn.data_parallel import auto_wrap_bn
from fairscale.nn.wrap import auto_wrap, config_auto_wrap_policy, default_auto_wrap_policy, enable_wrap, wrap
from fairscale.nn.wrap.auto_wrap import ConfigAutoWrap
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from toy import ADAM, network, train


def shard_by_size(module, min_num_params, **options):
    """Shard each module that has enough values outside its sharded children. Returns how many are left unsharded."""
    unsharded = sum(parameter.numel() for parameter in module.parameters())
    if isinstance(module, nn.MultiheadAttention):  # it reads its child's weights without calling it
        return unsharded
    for child in module.children():
        unsharded -= sum(parameter.numel() for parameter in child.parameters())
        unsharded += shard_by_size(child, min_num_params, **options)
    if unsharded < min_num_params or isinstance(module, nn.ModuleList | nn.ModuleDict):  # which have no forward pass
        return unsharded
    fully_shard(module, **options)
    return 0


def trained_with_count(model, kind):
    count = sum(isinstance(module, kind) for module in model.modules())
    return train(model, torch.optim.AdamW(model.parameters(), **ADAM)), count


def before_by_size():
    policy = functools.partial(default_auto_wrap_policy, min_num_params=140)
    with enable_wrap(wrapper_cls=FullyShardedDataParallel, reshard_after_forward=False):
        assert ConfigAutoWrap.in_autowrap_context
        model = auto_wrap(network(), auto_wrap_policy=policy)
    return trained_with_count(model, FullyShardedDataParallel)


def after_by_size():
    model = network()
    shard_by_size(model, 140, reshard_after_forward=False)
    if not isinstance(model, FSDPModule):
        fully_shard(model, reshard_after_forward=False)
    return trained_with_count(model, FSDPModule)


def with_batch_norm():
    model = network()
    model[0].insert(2, nn.BatchNorm1d(16))
    return model


def before_by_choice():
    model = auto_wrap_bn(with_batch_norm(), wrap_it=False)
    model[1].wrapper_config = {"reshard_after_forward": False}
    with enable_wrap(config_auto_wrap_policy, wrapper_cls=FullyShardedDataParallel):
        model = wrap(auto_wrap(model))
    return trained_with_count(model, FullyShardedDataParallel)


def after_by_choice():
    model = with_batch_norm()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d):  # it stays in float32, whatever the policy of the rest
            fully_shard(module, mp_policy=MixedPrecisionPolicy(cast_forward_inputs=False), reshard_after_forward=False)
    fully_shard(model[1], reshard_after_forward=False)
    return trained_with_count(fully_shard(model), FSDPModule)
