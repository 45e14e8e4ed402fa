"""State dicts of `fully_shard` and of tensor parallelism that each rank saved for itself."""

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from compat.checkpoint import load
from compat.testing import run_ranks
from tests.checkpoint.sources.torch_fsdp import nets
from tests.checkpoint.sources.torch_fsdp.expectations import assert_as_gathered
from tests.checkpoint.support import FIXTURES, assert_same_bits, converted, refusal


def whole(value):
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    return value.full_tensor() if isinstance(value, DTensor) else value


def sharded(model, mesh):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 6), nn.Linear(6, 3))


def save(model, folder, rank, named=True):
    optimizer = nets.adamw(model)
    for parameter in model.parameters():
        parameter.grad = parameter.detach() * 3
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": get_optimizer_state_dict(model, optimizer)}
    (folder / "input").mkdir(parents=True, exist_ok=True)
    own = state if named else {**state, "optimizer": optimizer.state_dict()}
    torch.save({**own, "loose": next(model.parameters()).detach() + 1}, folder / f"input/save.{rank}.pt")
    gathered = whole(state)
    if rank == 0:
        torch.save(gathered, folder / "expected.pt")


@pytest.mark.slow
def test_meshes_of_one_and_two_dimensions(tmp_path):
    def work(rank):
        line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        save(sharded(nets.net(), line), tmp_path / "named", rank)
        save(sharded(nets.net(), grid), tmp_path / "hybrid", rank, named=False)
        save(sharded(nets.net(), grid["tp"]), tmp_path / "groups", rank)
        split = parallelize_module(layers(), grid["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        save(fully_shard(split, mesh=grid["dp"]), tmp_path / "parallel", rank)
        torch.save({"weight": DTensor.from_local(torch.ones(2), line, [Partial()])}, tmp_path / f"sum_rank{rank}.pt")
        model = sharded(nets.net(), line)
        load(FIXTURES / "torch_fsdp/local/input", model, optimizer := nets.adamw(model))
        return whole(model.state_dict()), whole({name: optimizer.state[p] for name, p in model.named_parameters()})

    weights, state = run_ranks(work, 4)[3]
    expected = torch.load(FIXTURES / "torch_fsdp/local/expected.pt")
    assert_same_bits(weights, expected["model"])
    for name, entry in expected["optimizer"]["state"].items():
        assert_same_bits(state[name], entry)

    output, report = converted(tmp_path / "named/input", tmp_path)
    assert_as_gathered(output, tmp_path / "named", nets.net())
    assert report.ties == {"head.weight": "embed.weight"}
    assert report.not_kept == ["loose: only one rank's shard of it is in a file"]
    assert_as_gathered(converted(tmp_path / "parallel/input", tmp_path)[0], tmp_path / "parallel", layers())
    output, _ = converted(tmp_path / "hybrid/input", tmp_path, model=nets.net)
    assert_as_gathered(output, tmp_path / "hybrid", nets.net())
    assert "does not say where its values belong" in refusal(tmp_path / "sum_rank0.pt", tmp_path)

    output, report = converted([tmp_path / f"groups/input/save.{rank}.pt" for rank in (0, 1)], tmp_path)
    assert_as_gathered(output, tmp_path / "groups", nets.net())
    assert "taken for replicas" in report.assumed[0]
