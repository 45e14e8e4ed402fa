"""What `load` reads, what it refuses, and what it leaves as it was."""

import argparse
import os
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from compat.checkpoint import CheckpointError, DamagedError, MismatchError, UnsupportedError, convert, load, save
from compat.checkpoint.live.view import pieces
from compat.nn import FullyShardedDataParallel
from compat.testing import run_ranks
from tests.checkpoint.live.harness import (
    Net,
    adamw,
    assert_same,
    net,
    plain_state,
    shard_fully,
    target,
    train,
    trained,
    whole,
)


def weights(model):
    return {name: whole(tensor).clone() for name, tensor in model.state_dict().items()}


def altered():
    model = net(1)
    model.added, model.mix = nn.Linear(2, 2), nn.Conv1d(5, 5, 1)
    del model.blocks[1].gate
    return model


def test_misfits_are_reported_together_on_every_rank(legacy):
    def work(rank):
        model = shard_fully(altered())
        before = weights(model)
        optimizer = adamw(model.parameters(), lr=0.5)
        with pytest.raises(MismatchError) as refusal:
            load(legacy / "described", model, optimizer)
        assert_same(weights(model), before)
        assert not optimizer.state and optimizer.param_groups[0]["lr"] == 0.5
        with pytest.warns(UserWarning, match="loaded in part") as warned:
            load(legacy / "described", model, optimizer, strict=False)
        assert optimizer.state[model.mix.bias]["step"] == 2 and model.mix.weight not in optimizer.state
        return str(refusal.value), str(warned[0].message), before, weights(model)

    saved = trained(2)[0].state_dict()
    for refusal, warning, before, after in run_ranks(work, 2):
        for text in (refusal, warning):
            assert "described" in text and "missing from the checkpoint: added.weight, added.bias" in text
            assert "blocks.1.gate" in text and "mix.weight ([5, 5, 3] saved, [5, 5, 1] in the model)" in text
        kept = ("added.weight", "added.bias", "mix.weight")
        assert_same(after, {name: (before if name in kept else saved)[name] for name in before}, atol=2e-6)


def test_a_failure_on_one_rank_raises_on_all(legacy, tmp_path, monkeypatch):
    shutil.copytree(legacy / "described", tmp_path / "flipped")
    shard = tmp_path / "flipped" / "shard2.pt"
    data = bytearray(shard.read_bytes())
    data[data.index(torch.load(shard)["model"]["flat_param_0"].numpy().tobytes()) + 9] ^= 1
    shard.write_bytes(data)
    save(tmp_path / "one.pt", *trained(1))
    save(tmp_path / "two.pt", *trained(2))
    shutil.copy(tmp_path / "one.pt", tmp_path / "copy.pt")

    def fail(*arguments):
        raise OSError("the disk went away")

    def work(rank):
        model, optimizer = target("fully-shard")
        before = weights(model)
        with pytest.raises(DamagedError, match=r"shard2.pt.*checksum"):
            load(tmp_path / "flipped", model, optimizer)
        with pytest.raises(CheckpointError, match="absent"):
            load(tmp_path / ("absent" if rank == 1 else "one.pt"), model, optimizer)
        with pytest.raises(MismatchError, match="the same source"):
            load(tmp_path / ("two.pt" if rank == 1 else "one.pt"), model, optimizer)
        assert_same(weights(model), before)
        load(tmp_path / ("copy.pt" if rank == 1 else "one.pt"), model, optimizer)
        assert_same(weights(model), dict(trained(1)[0].state_dict()))
        if rank == 1:
            monkeypatch.setattr(pieces, "fill_box", fail)
        with pytest.raises(CheckpointError, match=r"(?s)the disk went away.*on rank 1.*now incomplete"):
            load(tmp_path / "two.pt", model, optimizer)

    run_ranks(work, 2)


def test_each_rank_reads_its_share(tmp_path):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Linear(256, 400, bias=False) for _ in range(8)))

    def shard(rank):
        model = FullyShardedDataParallel(build())
        saved = {"model": model.local_state_dict(), "metadata": model.local_metadata_dict()}
        torch.save(saved, tmp_path / "legacy" / f"shard{rank}.pt")

    (tmp_path / "legacy").mkdir()
    run_ranks(shard, 4)
    for name in ("saved.safetensors", "saved.pt", "saved"):
        convert(tmp_path / "legacy", tmp_path / name)

    def work(rank):
        shares, read, real = {}, [], os.preadv
        os.preadv = lambda *arguments: read.append(count := real(*arguments)) or count
        for model in (fully_shard(build(), mesh=init_device_mesh("cpu", (4,))), FullyShardedDataParallel(build())):
            for name in ("saved.safetensors", "saved.pt", "saved", "legacy"):
                read.clear()
                load(tmp_path / name, model)
                shares[type(model).__name__, name] = sum(read) / (8 * 256 * 400 * 4 / 4)
        return shares

    for shares in run_ranks(work, 4):
        for (_, name), share in shares.items():
            passes = 1 if name.endswith("safetensors") else 2  # the others have checksums, which the ranks divide too
            assert passes <= share < passes + 0.1, shares


def test_ranks_find_each_other_after_an_evaluation_and_a_wrong_argument(tmp_path):
    def work(rank):
        torch.manual_seed(0)
        model = fully_shard(nn.Linear(3, 3), mesh=init_device_mesh("cpu", (2,)))
        want = weights(model)
        with torch.no_grad():
            model(torch.ones(3))  # the root's parameters stay whole, and so have no mesh
        save(tmp_path / "saved.pt", model)
        assert_same(dict(torch.load(tmp_path / "saved.pt")["model"]), want)
        with pytest.raises(UnsupportedError, match="extra is a list"):
            save(tmp_path / "saved.pt", model, extra=None if rank else [1])
        with pytest.raises(CheckpointError, match="no source was given"):
            load([] if rank else tmp_path / "saved.pt", model)

        from fairscale.optim import OSS

        with pytest.raises(UnsupportedError, match="this OSS is fairscale's own"):
            save(tmp_path / "refused", plain := net(), OSS(plain.parameters(), torch.optim.Adam))

    run_ranks(work, 2)


def test_a_tie_that_was_trained_apart_is_refused(tmp_path):
    untied = net()
    untied.head.weight = nn.Parameter(torch.randn(11, 5))
    save(tmp_path / "untied.pt", untied)
    with pytest.raises(MismatchError, match=r"tied in the model and different.*embed.weight and head.weight"):
        load(tmp_path / "untied.pt", net(1))


def test_models_without_values(tmp_path, caplog):
    save(tmp_path / "saved.pt", net())
    with torch.device("meta"):
        model = Net()
    with pytest.raises(UnsupportedError, match="to_empty"):
        load(tmp_path / "saved.pt", model)
    load(tmp_path / "saved.pt", model.to_empty(device="cpu"))
    assert_same(model.state_dict(), net().state_dict())
    assert "to_empty() undoes ties" in caplog.text
    save(tmp_path / "saved.pt", *trained(1))
    with pytest.raises(MismatchError, match=r"head.weight \(the saving run tied it to embed.weight"):
        load(tmp_path / "saved.pt", model, adamw(model.parameters()))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = nn.BatchNorm1d(3)  # a real child of that name
        self.again = self.module
        self.image = nn.Parameter(torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last))
        self.nothing = nn.Parameter(torch.empty(0, 4))
        self.register_buffer("mask", torch.rand(4) > 0.5)
        self.notes = {"seen": torch.randn(2), "name": str(torch.rand(()))}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


@pytest.mark.parametrize("name", ["saved", "saved.pt"])
def test_odd_modules_and_extra(tmp_path, name):
    model, other = Stateful(), Stateful()
    model.module(torch.randn(4, 3))
    plain = {"step": 3, 7: [None, (1.5, b"x"), {"a"}], "empty": {}, "counts": Counter([1]), "dtype": torch.bfloat16}
    extra = {"rng": torch.get_rng_state(), "array": np.arange(3), "args": argparse.Namespace(lr=np.float32(0.5))}
    save(tmp_path / name, model, extra=plain | extra)
    got = load(tmp_path / name, other)
    assert_same([got.pop("rng"), got.pop("array")], [extra["rng"], torch.arange(3)])
    assert got == plain | {"args": {"lr": 0.5}}
    assert other.notes.pop("name") == model.notes.pop("name")
    assert_same(other.state_dict(), model.state_dict())
    with pytest.raises(UnsupportedError, match=r"extra.hook is a builtin"):
        save(tmp_path / name, model, extra={"hook": print})


def test_extra_state_comes_back_as_it_was_or_is_refused(tmp_path):
    model, other = Stateful(), Stateful()
    for notes in ({}, {3: 1, "a": {"empty": {}}, "b": [{4: 5}]}):
        model.notes, other.notes = notes, None
        save(tmp_path / "saved", model)
        load(tmp_path / "saved", other)
        assert other.notes == notes
    model.notes, other.notes = {7: np.arange(2)}, {0: None, 7: np.zeros(2)}
    torch.save(model.state_dict(), tmp_path / "stock.pt")
    convert(tmp_path / "stock.pt", tmp_path / "converted")
    load(tmp_path / "converted", other)
    assert repr(other.notes) == repr(model.notes)
    model.notes = {"step": 1, "limit": slice(3)}
    torch.save(model.state_dict(), tmp_path / "stock.pt")
    with pytest.raises(MismatchError, match=r"_extra_state.limit"):
        load(tmp_path / "stock.pt", other)


@pytest.mark.parametrize("name", ["saved", "saved.pt"])
def test_extra_may_hold_another_model_and_optimizer(tmp_path, name):
    average, second = trained(1)
    extra = {"model": average.state_dict(), "optimizer": second.state_dict()}
    save(tmp_path / name, *trained(2), extra=extra)
    got = load(tmp_path / name, *(built := target("plain")))
    assert_same(plain_state(*built), plain_state(*trained(2)))
    assert got["optimizer"].pop("param_groups") == extra["optimizer"].pop("param_groups")
    assert_same(got, extra)
    assert load(tmp_path / name, net(1)).keys() == extra.keys()


def test_safetensors_says_what_it_leaves_out(tmp_path):
    with pytest.warns(UserWarning, match="holds only weights"):
        save(tmp_path / "saved.safetensors", *trained(1))
    model = net(1)
    assert load(tmp_path / "saved.safetensors", model) == {}
    assert_same(model.state_dict(), trained(1)[0].state_dict())


def test_real_fairscales_oss_loads_by_position(tmp_path):
    def old(rank):
        from fairscale.optim import OSS

        model = net()
        optimizer = OSS(model.parameters(), torch.optim.AdamW, lr=0.01, weight_decay=0.1, eps=1e-4)
        train(model, optimizer, range(2))
        optimizer.consolidate_state_dict()
        if rank == 0:
            weights = {f"module.{name}": tensor for name, tensor in model.state_dict().items()}
            torch.save({"model": weights, "optimizer": optimizer.state_dict()}, tmp_path / "oss.pt")
        dist.barrier()
        for kind in ("shim", "fsdp1", "zero"):
            load(tmp_path / "oss.pt", *(built := target(kind)))
            save(tmp_path / kind, *built)

    run_ranks(old, 2)
    for kind in ("shim", "fsdp1", "zero"):
        load(tmp_path / kind, *(built := target("plain")))
        assert_same(plain_state(*built), plain_state(*trained(2)))


def test_values_that_differ_between_ranks_are_kept_or_refused(tmp_path):
    def build(seed, rank, groups):
        torch.manual_seed(seed + rank)
        (layer := nn.Linear(3, 3)).register_buffer("load", torch.rand(2))
        expert = FullyShardedDataParallel(layer, process_group=groups[rank], no_broadcast_optim_state=True)
        torch.manual_seed(seed)
        model = FullyShardedDataParallel(nn.Sequential(nn.Linear(3, 3), expert))
        return model, adamw(model.parameters())

    def work(rank):
        groups = [dist.new_group([own]) for own in range(2)]
        (model, optimizer), (other, other_optimizer) = build(0, rank, groups), build(5, rank, groups)
        model(torch.ones(3)).sum().backward()
        optimizer.step()
        save(tmp_path / "experts.pt", model, optimizer)
        load(tmp_path / "experts.pt", other, other_optimizer)
        assert_same(other.local_state_dict(), model.local_state_dict())
        assert_same(other_optimizer.state_dict()["state"], optimizer.state_dict()["state"])
        model[1].load.zero_()  # of legacy files, only rank 0's buffers are read
        saved = {"model": model.local_state_dict(), "optimizer": optimizer.state_dict(), **model.local_metadata_dict()}
        torch.save(saved, tmp_path / f"shard{rank}.pt")
        dist.barrier()
        other, other_optimizer = build(6, rank, groups)
        load(tmp_path / f"shard{rank}.pt", other, other_optimizer, keep_experts=True)
        assert_same(other.local_state_dict(), model.local_state_dict())
        assert_same(other_optimizer.state_dict()["state"], optimizer.state_dict()["state"])
        with pytest.raises(MismatchError, match="should be a copy on ranks 0 and 1"):
            save(tmp_path / "unequal", net(rank), process_group=dist.group.WORLD)
        drifted = net(0)
        for tensor in drifted.state_dict().values():
            tensor.view(-1)[tensor.numel() // 2] += rank * (1e-5 if tensor.is_floating_point() else 1)
        save(tmp_path / "drifted", drifted, process_group=dist.group.WORLD)
        load(tmp_path / "drifted", drifted)
        assert_same(drifted.state_dict(), net(0).state_dict())
        with pytest.raises(MismatchError, match="Pass a process_group that has all ranks"):
            save(tmp_path / "part", model, process_group=groups[rank])

    run_ranks(work, 2)
    assert {"1.rank_0.weight", "1.rank_1.weight"} < set(torch.load(tmp_path / "experts.pt")["model"])
