"""`load` and `save` for models on accelerators, against one process on the CPU."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from compat.checkpoint import load, save
from compat.nn import FullyShardedDataParallel as FSDP
from compat.nn import ShardedDataParallel
from compat.optim import OSS
from tests.nn.data_parallel.fsdp.harness import Model, adam, assert_same_weights, loss, train, trained_plainly, wrapped


class Shardable(Model):
    """`fully_shard` takes no 0-dim parameter."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.scale = torch.nn.Parameter(torch.tensor([0.7]))


def with_adam(model):
    return model, adam(model.parameters())


def sharded_ddp(model, **options):
    optimizer = OSS(model.parameters(), adam)
    return ShardedDataParallel(model, optimizer, **options), optimizer


def natively(model, device, offload):
    torch.accelerator.set_device_index(device.index)  # torch's own FSDP needs that
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, offload_policy=offload)
    return with_adam(model)


BUILDERS = {
    "ddp": lambda model, device: with_adam(DistributedDataParallel(model.to(device), init_sync=False)),
    "sharded_ddp": lambda model, device: sharded_ddp(model.to(device)),
    "shard_gradients": lambda model, device: sharded_ddp(model.to(device), shard_gradients=True),
    "fsdp": lambda model, device: with_adam(wrapped(FSDP, model.to(device))),
    "moved_late": lambda model, device: with_adam(wrapped(FSDP, model, flatten_parameters=False).to(device)),
    "offloaded": lambda model, device: with_adam(wrapped(FSDP, model, cpu_offload=True).to(device)),
    "fully_shard": lambda model, device: natively(model, device, OffloadPolicy()),
    "fully_shard_offloaded": lambda model, device: natively(model, device, CPUOffloadPolicy()),
}


def step(model, optimizer, index, device):
    train(model, optimizer, [index], lambda model, step: loss(model, step, dist.get_rank(), device))


@pytest.mark.parametrize("selects_device", [pytest.param(True, marks=pytest.mark.slow), False])
@pytest.mark.slow
def test_each_kind_of_model_resumes_from_the_one_before(accelerators, tmp_path, selects_device):

    def scenario(rank, device):
        current, previous = torch.accelerator.current_device_index(), None
        for index, (name, build) in enumerate(BUILDERS.items()):
            torch.accelerator.set_device_index(current)  # as at the start of a script
            model, optimizer = build(Shardable(seed=index), device)
            if previous is not None:
                load(previous, model, optimizer)
            step(model, optimizer, index, device)
            save(previous := tmp_path / name, model, optimizer)

    accelerators.run(scenario, selects_device=selects_device)
    for index, name in enumerate(BUILDERS):
        model = Shardable(seed=9)
        load(tmp_path / name, model)
        assert_same_weights(model, trained_plainly(range(index + 1), Shardable(), range(2)))


@pytest.mark.slow
def test_hybrid_shards_in_mixed_precision_are_saved_and_loaded_whole(accelerators, tmp_path):
    def scenario(rank, device):
        shard, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
        replicate, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        options = {"process_group": (shard, replicate), "mixed_precision": True, "compute_dtype": torch.bfloat16}
        model, optimizer = with_adam(wrapped(FSDP, Model().to(device), **options))
        step(model, optimizer, 0, device)
        save(tmp_path / "last", model, optimizer)
        torch.accelerator.set_device_index(0)
        resumed, fresh = with_adam(wrapped(FSDP, Model(seed=1).to(device), cpu_offload=True, **options))
        load(tmp_path / "last", resumed, fresh)
        step(model, optimizer, 1, device)
        step(resumed, fresh, 1, device)
        assert_same_weights(resumed, model)

    accelerators.run(scenario, 4, selects_device=False)
