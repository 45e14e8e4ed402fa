"""fairscale's small helpers, and what torch has for each. The two functions of a pair list them in the same order.

`torch.utils._pytree` is private by name. torch's own distributed code is built on it.
"""

import numpy as np
import torch
import torch.distributed as dist
from fairscale.internal import containers, parallel, params, torch_version
from fairscale.nn import FullyShardedDataParallel
from fairscale.nn.data_parallel.fsdp_optim_utils import is_singleton_tensor
from fairscale.nn.model_parallel import utils
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from toy import batch, loss_of, network

TREE = {"inputs": [torch.ones(2), 3], "mask": torch.zeros(2)}


def before_containers():
    keys, values = containers.pack_kwargs(1, mask=2)
    tensors, rest = containers.split_non_tensors((torch.ones(2), 3))
    return [
        containers.apply_to_tensors(torch.neg, TREE),
        containers.apply_to_type(lambda item: isinstance(item, int), float, TREE),
        containers.from_np(containers.to_np(TREE)),
        params.recursive_copy_to_device(TREE, non_blocking=False, device=torch.device("cpu")),
        containers.unpack_kwargs(keys, values),
        containers.unpack_non_tensors(tensors, rest),
    ]


def after_containers():
    return [
        tree_map_only(torch.Tensor, torch.neg, TREE),
        tree_map_only(int, float, TREE),
        tree_map_only(np.ndarray, torch.from_numpy, tree_map_only(torch.Tensor, torch.Tensor.numpy, TREE)),
        tree_map_only(torch.Tensor, lambda tensor: tensor.to("cpu"), TREE),
        tree_unflatten(*tree_flatten(((1,), {"mask": 2}))),
        tree_unflatten(*tree_flatten((torch.ones(2), 3))),
    ]


def before_tensors():
    model = network()
    loss_of(model, 0).backward()
    utils.ensure_divisibility(8, 2)
    return [
        params.calc_grad_norm(list(model.parameters()), 2),
        parallel.chunk_and_pad(torch.ones(5), 2),
        utils.split_tensor_along_last_dim(batch(0), 2),
        utils.divide_and_check_no_remainder(8, 2),
        utils.VocabUtility.vocab_range_from_global_vocab_size(10, rank=1, world_size=2),
        is_singleton_tensor(torch.tensor(1)),
        torch_version() >= (2, 0, 0),
    ]


def after_tensors():
    model = network()
    loss_of(model, 0).backward()
    assert 8 % 2 == 0
    return [
        torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()]),
        torch.nn.functional.pad(torch.ones(5), (0, -5 % 2)).chunk(2),
        batch(0).chunk(2, dim=-1),
        8 // 2,
        (10 // 2 * 1, 10 // 2 * 2),
        torch.tensor(1).dim() == 0,
        torch.__version__ >= "2.0.0",
    ]


def before_groups():
    group = parallel.get_process_group_cached(parallel.ProcessGroupName.reduce_scatter, ranks=[0, 1])
    parallel.validate_process_group(torch.device("cpu"), group)
    parallel.enable_pytorch_sync_bn(network())
    total = torch.ones(1)
    params.Workhandle(dist.all_reduce(total, group=group, async_op=True), callback=None).handle.wait()
    return total, params.get_global_rank(group, 1)


def after_groups():
    group = dist.new_group([0, 1])  # keep it: each call makes another. Neither it nor SyncBatchNorm needs preparing
    total = torch.ones(1)
    dist.all_reduce(total, group=group, async_op=True).wait()
    return total, dist.get_global_rank(group, 1)


def before_one_rank():
    from fairscale.fair_dev.testing.testing import DummyProcessGroup

    return loss_of(FullyShardedDataParallel(network(), process_group=DummyProcessGroup(rank=0, size=1)), 0).detach()


def after_one_rank():
    return loss_of(network(), 0).detach()
