"""Every kind of model loads and saves every format."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from compat.checkpoint import load, save
from compat.checkpoint.live.view.pieces import local_values
from compat.nn import FullyShardedDataParallel
from compat.testing import run_ranks
from tests.checkpoint.live.harness import (
    TARGETS,
    adamw,
    assert_same,
    file_state,
    grid,
    loss,
    net,
    plain_state,
    shard_fully,
    shim,
    target,
    tensor_parallel,
    train,
    trained,
)

BY_WORLD_SIZE = [
    (2, ["ddp", "columns", "tp", "fsdp1-no-shard", "compiled", "shim-meta"]),
    (3, ["zero", "fsdp1", "meta", "oss", "shim-unflattened"]),
    (1, ["plain", "flattened", "shim"]),
    (4, ["fully-shard", "fsdp1-orig", "hybrid", "shim", "tp-fully-shard", "fsdp1-hybrid", "shim-hybrid"]),
]


@pytest.mark.slow
def test_a_run_from_fairscale_passes_through_every_target(legacy, tmp_path):
    assert {name for _, names in BY_WORLD_SIZE for name in names} == set(TARGETS)
    names = (f"{index}{suffix}" for index, suffix in enumerate(itertools.cycle(["", ".pt"])))
    source, total = legacy / "described", 2
    for world_size, kinds in BY_WORLD_SIZE:
        paths = [source, *(tmp_path / next(names) for _ in kinds)]

        def work(rank, kinds=kinds, paths=paths):
            for kind, (before, after) in zip(kinds, itertools.pairwise(paths), strict=True):
                model, optimizer = target(kind)
                step = load(before, model, optimizer)["step"]
                train(model, optimizer, [step])
                save(after, model, optimizer, extra={"step": step + 1})

        run_ranks(work, world_size)
        source, total = paths[-1], total + len(kinds)
    model, optimizer = target("plain")
    assert load(source, model, optimizer) == {"step": total}
    assert_same(plain_state(model, optimizer), plain_state(*trained(total)), atol=2e-6)


@pytest.mark.parametrize(("world_size", "kinds"), BY_WORLD_SIZE)
@pytest.mark.slow
def test_a_load_and_a_save_change_no_bit(legacy, tmp_path, world_size, kinds):
    """The targets have trained, have gradients left, and hold what a forward pass without a backward pass gathered."""
    reference, reference_optimizer = target("plain")
    load(legacy / "described", reference, reference_optimizer)
    want = plain_state(reference, reference_optimizer)
    assert_same(want, plain_state(*trained(2)), atol=2e-6)
    wanted_loss = loss(reference, 0).detach()

    def work(rank):
        for kind in kinds:
            model, optimizer = target(kind)
            load(legacy / "described", model)
            assert not any(local_values(parameter).isnan().any() for parameter in model.parameters())
            train(model, optimizer, [7])
            with torch.no_grad():
                loss(model, 0)
            load(legacy / "bare", model, optimizer)
            with torch.no_grad():
                assert_same(loss(model, 0), wanted_loss, atol=2e-6)
            save(tmp_path / kind, model, optimizer)
            save(tmp_path / f"{kind}.pt", model, optimizer)
            save(tmp_path / f"{kind}.safetensors", model)

    run_ranks(work, world_size)
    for kind in kinds:
        assert_same(file_state(tmp_path / f"{kind}.pt"), want)
        assert list(torch.load(tmp_path / f"{kind}.pt")["model"]) == list(want["model"]), kind
        assert_same(load_file(tmp_path / f"{kind}.safetensors"), want["model"])
        model, optimizer = target("plain")
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=tmp_path / kind, no_dist=True)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        assert_same(plain_state(model, optimizer), want)
        assert optimizer.param_groups[0]["lr"] == 0.01
    assert not list(tmp_path.glob(".*"))


def resume_on_two_tensor_parallel_ranks(source, folder):
    """Take a checkpoint of two steps on to four, and compare that with plain torch."""

    def work(rank):
        model = tensor_parallel(net(1), grid(1, ("dp", "tp")))
        optimizer = adamw(model.parameters(), lr=0.5)
        load(source, model, optimizer)
        train(model, optimizer, range(2, 4))
        save(folder / "1x2.pt", model, optimizer)

    run_ranks(work, 2)
    assert_same(file_state(folder / "1x2.pt"), plain_state(*trained(4)), atol=2e-6)


def test_a_plain_run_resumes_on_a_mesh_of_two_dimensions(tmp_path):
    save(tmp_path / "plain", *trained(2))
    resume_on_two_tensor_parallel_ranks(tmp_path / "plain", tmp_path)


@pytest.mark.slow
def test_two_dimensions_resume_on_another_mesh(tmp_path):
    def first(rank):
        model = tensor_parallel(net(), grid(2, ("dp", "tp")))
        optimizer = adamw(model.parameters())
        train(model, optimizer, range(2))
        save(tmp_path / "2x2", model, optimizer)
        assert len(list((tmp_path / "2x2").glob("*.distcp"))) == 4

    run_ranks(first, 4)
    resume_on_two_tensor_parallel_ranks(tmp_path / "2x2", tmp_path)


def test_a_load_clears_the_padding_of_shards(tmp_path):
    save(tmp_path / "whole.pt", whole := torch.nn.Linear(2, 1))

    def work(rank):
        model = FullyShardedDataParallel(torch.nn.Linear(2, 1))
        [shard] = model.parameters()
        shard.detach().fill_(torch.nan)  # as to_empty() may leave it
        load(tmp_path / "whole.pt", model)
        return shard.tolist()

    assert run_ranks(work, 2) == [whole.weight[0].tolist(), [whole.bias.item(), 0]]


def test_half_of_the_ranks_load_and_save_while_the_others_do_something_else(legacy, tmp_path):
    def work(rank):
        halves = grid(2, ("half", "own"))
        group = halves.get_group("own")
        if rank < 2:
            total = torch.ones(1)
            dist.all_reduce(total, group=group)
            return total.item()
        wrapped = [
            shard_fully(net(1), halves["own"]),
            shim(net(1), process_group=group),
            DistributedDataParallel(net(1), process_group=group),
        ]
        for index, model in enumerate(wrapped):
            optimizer = adamw(model.parameters())
            load(legacy / "described", model, optimizer)
            save(tmp_path / str(index), model, optimizer, process_group=group if index else None)
        if rank == 3:
            save(tmp_path / "alone.pt", *trained(2))
        return None

    assert run_ranks(work, 4) == [2, 2, None, None]
    for name in ("0", "1", "2", "alone.pt"):
        model, optimizer = target("plain")
        load(tmp_path / name, model, optimizer)
        assert_same(plain_state(model, optimizer), plain_state(*trained(2)), atol=2e-6)


def _on_a_gpu(rank, source, dest):
    model = shard_fully(net(1).cuda(), init_device_mesh("cuda", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    load(source, model, optimizer)
    assert all(value.is_cuda for entry in optimizer.state.values() for value in entry.values())
    save(dest, model, optimizer)
    load(dest, model, optimizer)
    save(dest.with_suffix(".pt"), model, optimizer)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_gpus(tmp_path):
    save(tmp_path / "source.pt", *trained(2))
    work = functools.partial(_on_a_gpu, source=tmp_path / "source.pt", dest=tmp_path / "saved")
    run_ranks(work, min(torch.cuda.device_count(), 2), backend="nccl")
    assert_same(file_state(tmp_path / "saved.pt"), file_state(tmp_path / "source.pt"))
