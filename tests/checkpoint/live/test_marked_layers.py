"""Tensor-parallel layers of the user's own, with Megatron's marks."""

from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from compat.checkpoint import CheckpointError, load, save
from compat.nn import FullyShardedDataParallel
from compat.optim import OSS
from compat.testing import run_ranks
from tests.checkpoint import support
from tests.checkpoint.live.harness import assert_same, file_state

SPLITS = {"qkv.weight": (0, 3), "qkv.bias": (0, 3), "out.weight": (1, 1)}  # the dim and the stride


def marked(model):
    for name, (dim, stride) in SPLITS.items():
        vars(model.get_parameter(name)).update(tensor_model_parallel=True, partition_dim=dim, partition_stride=stride)
    return model


def layers(parts):
    return marked(nn.Sequential(OrderedDict(qkv=nn.Linear(4, 12 // parts), out=nn.Linear(4 // parts, 4))))


WRAPPINGS = {
    "ddp": lambda model, mesh: nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group()),
    "flat": lambda model, mesh: FullyShardedDataParallel(model, mesh.get_group()),
    "unflattened": lambda model, mesh: FullyShardedDataParallel(model, mesh.get_group(), flatten_parameters=False),
    "fully_shard": lambda model, mesh: marked(fully_shard(model, mesh=mesh)),
}


@pytest.mark.parametrize(
    "wrappings", [["ddp", "flat"], pytest.param(["unflattened", "fully_shard"], marks=pytest.mark.slow)]
)
def test_slices_load_and_are_saved_whole_under_each_wrapper(tmp_path, wrappings):
    whole, optimizer = support.trained(layers(1))
    save(tmp_path / "whole.pt", whole, optimizer)

    def work(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        group = {"tensor_parallel_group": mesh["tp"].get_group()}
        load(tmp_path / "whole.pt", plain := layers(2), **group)
        assert torch.equal(plain.qkv.weight, torch.cat(whole.qkv.weight.chunk(6)[rank % 2 :: 2]))
        for name in wrappings:
            model = WRAPPINGS[name](layers(2), mesh["dp"])
            own = torch.optim.Adam(model.parameters())
            with pytest.raises(CheckpointError, match="tensor_parallel_group"):
                load(tmp_path / "whole.pt", model, own)
            load(tmp_path / "whole.pt", model, own, **group)
            with pytest.raises(CheckpointError, match="tensor parallel"):
                save(tmp_path / "slices.pt", model, own)
            with pytest.raises(CheckpointError, match="both in tensor_parallel_group"):  # although the sizes fit
                load(tmp_path / "whole.pt", model, tensor_parallel_group=mesh["dp"].get_group())
            with pytest.raises(CheckpointError, match="both in tensor_parallel_group"):
                save(tmp_path / "slices.pt", model, tensor_parallel_group=dist.group.WORLD)
            save(tmp_path / f"{name}.pt", model, own, **group)
        with pytest.raises(TypeError, match="get_group"):
            load(tmp_path / "whole.pt", plain, tensor_parallel_group=mesh["tp"])

    run_ranks(work, 4)
    assert not (tmp_path / "slices.pt").exists()
    for name in wrappings:
        assert_same(file_state(tmp_path / f"{name}.pt"), file_state(tmp_path / "whole.pt"))


def test_without_the_group_only_a_wrapper_over_all_ranks_shows_replicas(tmp_path):
    def work(rank):
        save(tmp_path / "replicas.pt", nn.parallel.DistributedDataParallel(layers(1)))
        with pytest.raises(CheckpointError, match="tensor parallel"):
            save(tmp_path / "slices.pt", layers(2), process_group=dist.group.WORLD)
        (odd := layers(2)).out.weight.partition_dim = -1
        with pytest.raises(CheckpointError, match="partition_dim"):
            save(tmp_path / "slices.pt", odd, tensor_parallel_group=dist.group.WORLD)

    run_ranks(work, 2)
    assert [path.name for path in tmp_path.iterdir()] == ["replicas.pt"]


def test_a_wrapper_over_all_ranks_may_ignore_the_slices(tmp_path):
    save(tmp_path / "whole.pt", whole := layers(1))

    def work(rank):
        model = layers(2)
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, list(SPLITS))
        load(tmp_path / "whole.pt", nn.parallel.DistributedDataParallel(model), tensor_parallel_group=dist.group.WORLD)
        assert torch.equal(model.out.weight, whole.out.weight.chunk(2, 1)[rank])

    run_ranks(work, 2)


def test_the_group_of_a_sharded_optimizer_is_no_tensor_parallel_group(tmp_path):
    def work(rank):
        model = layers(2)
        for optimizer in (OSS(model.parameters(), lr=1), ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)):
            with pytest.raises(CheckpointError, match="both in tensor_parallel_group"):
                save(tmp_path / "slices.pt", model, optimizer, tensor_parallel_group=dist.group.WORLD)

    run_ranks(work, 2)
    assert not list(tmp_path.iterdir())
