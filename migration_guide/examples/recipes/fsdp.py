"""FullyShardedDataParallel becomes `fully_shard`, which adds no wrapper: each parameter becomes a DTensor in place.

Parameters keep their names and shapes. A rule such as "no weight decay for 1-D parameters" saw only flat shards on
fairscale, and now sees the real ones.
"""

import torch
from fairscale.nn import FullyShardedDataParallel
from fairscale.nn.data_parallel import TrainingState, get_fsdp_instances
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from toy import ADAM, batch, loss_of, network, train, weights_of, whole


def before():
    model = FullyShardedDataParallel(nn.Sequential(*map(FullyShardedDataParallel, network())))
    model.set_gradient_divide_factors(pre=2, post=2, recursive=True)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    for index in (0, 2):
        optimizer.zero_grad()
        with model.no_sync():
            loss_of(model, index).backward()
        loss_of(model, index + 1).backward()
        norm = model.clip_grad_norm_(0.1)
        optimizer.step()
    return weights_of(model), norm


def after():
    model = network()
    for module in (*model, model):
        fully_shard(module)
        module.set_gradient_divide_factor(2 * 2)
        module.set_force_sum_reduction_for_comms(True)  # only NCCL can multiply as it adds
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    for index in (0, 2):
        optimizer.zero_grad()
        model.set_requires_gradient_sync(False)
        loss_of(model, index).backward()
        model.set_requires_gradient_sync(True)
        loss_of(model, index + 1).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return weights_of(model), whole(norm)


def before_mixed_precision():
    model = FullyShardedDataParallel(
        network(), mixed_precision=True, compute_dtype=torch.bfloat16, fp32_reduce_scatter=True
    )
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    model(batch(0).bfloat16()).square().mean().backward()
    optimizer.step()
    return weights_of(model)


def after_mixed_precision():
    model = fully_shard(network(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32))
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    model(batch(0).bfloat16()).square().mean().backward()
    optimizer.step()
    return weights_of(model)


def before_tied_weights():
    model = network()
    shared = model[1][0].weight = model[0][0].weight
    model[0] = FullyShardedDataParallel(model[0], flatten_parameters=False)
    model[1] = FullyShardedDataParallel(model[1], flatten_parameters=False)
    model[1].append_shared_param(shared)
    assert len(model[1].non_shared_params()) == 3
    model = FullyShardedDataParallel(model, flatten_parameters=False)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    return train(model, optimizer)


def after_tied_weights():
    model = network()
    model[1][0].weight = model[0][0].weight
    fully_shard(model)  # one call covers both modules that share the weight
    return train(model, torch.optim.AdamW(model.parameters(), **ADAM))


def before_looking_inside():
    model = FullyShardedDataParallel(network())
    model._reset_lazy_init()
    model._lazy_init()
    loss_of(model, 0).backward()
    model.assert_state(TrainingState.IDLE)
    assert model._is_root and model.training_state is TrainingState.IDLE
    assert model.module.module is model._fsdp_wrapped_module._fpw_module
    return {
        "blocks": len(model.module.module),
        "sharded modules": len(get_fsdp_instances(model)),
        "place": [model.rank, model.world_size, model.process_group.size()],
        "is sharded": all(parameter._is_sharded for parameter in model.params_with_grad),
        "values": sum(parameter._orig_size.numel() for parameter in model.parameters()),
        "values here": sum(parameter._fp32_shard.numel() for parameter in model.parameters()),
    }


def after_looking_inside():
    model = fully_shard(network())
    model.reshard()  # nothing else needs resetting, and torch checks its own state
    loss_of(model, 0).backward()
    mesh = next(model.parameters()).device_mesh
    return {
        "blocks": len(model),
        "sharded modules": sum(isinstance(module, FSDPModule) for module in model.modules()),
        "place": [mesh.get_local_rank(), mesh.size(), mesh.get_group().size()],
        "is sharded": all(isinstance(p, DTensor) for p in model.parameters() if p.grad is not None),
        "values": sum(parameter.numel() for parameter in model.parameters()),
        "values here": sum(parameter.to_local().numel() for parameter in model.parameters()),
    }
