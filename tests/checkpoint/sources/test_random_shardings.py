"""Shard random models in random ways, and get the same bits back or a refusal. Never other bits."""

import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from compat.checkpoint import AmbiguousError, MissingError, convert, verify
from compat.checkpoint.containers.any_file import read_file
from compat.checkpoint.stores import locate
from compat.checkpoint.tensors import lazy
from tests.checkpoint import support
from tests.checkpoint.support import assert_matches, assert_same_bits, converted, save_all, trained

OPTIMIZERS = [torch.optim.Adam, torch.optim.NAdam, torch.optim.RMSprop, torch.optim.Adagrad]
DTYPES = [torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16]


def random_module(rng, depth=0):
    module = nn.Module()
    for name in rng.sample(["weight", "bias", "gain"], rng.randint(depth >= 2, 2)):
        shape = [rng.randint(1, 5) for _ in range(rng.choice([0, 1, 1, 2, 2, 3]))]
        module.register_parameter(name, nn.Parameter(torch.randn(shape)))
    if rng.random() < 0.3:
        module.register_buffer("table", torch.randn(rng.randint(1, 5)), persistent=rng.random() < 0.7)
    for name in rng.sample("zyxba", rng.randint(2 if depth == 0 else 0, 3) if depth < 2 else 0):
        module.add_module(name, random_module(rng, depth + 1))
    return module


def random_run(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = random_module(rng)
    model.add_module("end", nn.Linear(3, 4))
    wrappers = [path for path, _ in model.named_modules() if not path or rng.random() < 0.4]
    twins = [name for name, _ in model.named_parameters() if support.owner_of(name, wrappers) == ""]
    if twins and rng.random() < 0.4:
        owner = rng.choice(twins)
        model.add_module("twin", nn.Module())
        model.twin.register_parameter(owner.rpartition(".")[2], model.get_parameter(owner))
    frozen = rng.choice(wrappers[1:]) if wrappers[1:] and rng.random() < 0.3 else None
    for name, parameter in model.named_parameters():
        parameter.requires_grad = support.owner_of(name, wrappers) != frozen
    model.to(rng.choice(DTYPES))
    optimizer = rng.choice(OPTIMIZERS[:3] if frozen else OPTIMIZERS)(model.parameters(), lr=0.01)
    return rng, wrappers, *trained(model, optimizer, seed=seed)


@pytest.mark.parametrize("seed", support.seeds(8, 60))
def test_fsdp_shards(seed, tmp_path):
    rng, wrappers, model, optimizer = random_run(seed)
    world_size, unflattened = rng.choice([1, 2, 3, 5, 11]), [path for path in wrappers if rng.random() < 0.3]
    ranks = [support.fsdp_rank(model, optimizer, wrappers, r, world_size, unflattened) for r in range(world_size)]
    source = tmp_path / "source"
    save_all(source, ranks, _use_new_zipfile_serialization=rng.random() < 0.7, pickle_protocol=rng.randint(1, 5))
    output, _ = converted(source, tmp_path)
    assert_matches(output, model, optimizer)

    convert(source, tmp_path / "out.safetensors")
    assert_same_bits(load_file(tmp_path / "out.safetensors"), model.state_dict())
    convert(source, tmp_path / "dcp", model=(model, optimizer))
    assert verify(source, tmp_path / "dcp", model=(model, optimizer)).differences == []

    save_all(source, [{key: saved[key] for key in ("model", "optimizer")} for saved in ranks])
    output, _ = converted(source, tmp_path, model=model)
    assert_matches(output, model, optimizer)
    assert list(output["model"]) == list(model.state_dict())


def convert_or_refuse(source, folder, model, optimizer):
    """Without the model, a refusal is allowed. With it, none is."""
    assert_matches(converted(source, folder, model=(model, optimizer))[0], model, optimizer)
    try:
        output, _ = converted(source, folder)
    except (AmbiguousError, MissingError):
        return False
    assert_matches(output, model, optimizer)
    return True


@pytest.mark.slow
def test_gathered_state(tmp_path):
    outcomes = []
    for seed in range(80):
        _, wrappers, model, optimizer = random_run(seed)
        gathered = support.gathered_state(model, optimizer, wrappers)
        torch.save({"model": support.whole_state(model, wrappers), "optimizer": gathered}, tmp_path / "whole.pt")
        outcomes.append(convert_or_refuse(tmp_path / "whole.pt", tmp_path, model, optimizer))
    assert sum(outcomes) > 0.7 * len(outcomes)


@pytest.mark.parametrize("generation", [1, 2, 3, "files"])
@pytest.mark.slow
def test_oss_state(generation, tmp_path):
    outcomes = []
    for seed in range(40):
        rng, _, model, _ = random_run(seed)
        parameters, count = list(model.parameters()), rng.randint(1, 3)
        groups = [{"params": parameters[start::count], "lr": 0.01 * (start + 1)} for start in range(count)]
        model, optimizer = trained(model, torch.optim.Adam(groups), seed=seed)
        ranks = support.oss_ranks(optimizer, rng.randint(2, 4), None if generation in (1, 2) else 1)
        source, size = tmp_path / str(seed), len(groups)
        save_all(source, [model.state_dict()], "model.pt")
        if generation == "files":
            save_all(source, ranks, "optimizer_{}.pt")
        elif generation == 1:
            ranks = [{**saved, "param_groups": [g for g in saved["param_groups"] if g["params"]]} for saved in ranks]
            save_all(source, [{"states": ranks}], "optimizer.pt")
        elif generation == 2:
            save_all(source, [{"state": ranks}], "optimizer.pt")
        else:
            saved = {"state": [rank["state"] for rank in ranks], "local_state_dict": False}
            saved["param_groups"] = [group for rank in ranks for group in rank["param_groups"]]
            saved["partition"] = [(start, start + size) for start in range(0, size * len(ranks), size)]
            save_all(source, [saved], "optimizer.pt")
        outcomes.append(convert_or_refuse(source, tmp_path, model, optimizer))
    assert sum(outcomes) > 0.7 * len(outcomes)


@pytest.mark.parametrize("seed", support.seeds(10, 30))
def test_any_box_of_any_view(seed, tmp_path, monkeypatch):
    """With tiny blocks, so that every way of cutting the work is taken."""
    rng = random.Random(seed)
    monkeypatch.setattr(lazy, "BLOCK_BYTES", rng.choice([64, 1024]))
    monkeypatch.setattr(lazy, "_READ_COST_BYTES", 16)
    dims = rng.randint(1, 4)
    base = torch.randn([rng.randint(2, 7) for _ in range(dims)])
    view = base.permute(rng.sample(range(dims), dims))[
        tuple(slice(rng.randint(0, 1), None, rng.randint(1, 2)) for _ in range(dims))
    ]
    torch.save([view, view.contiguous(), view[:1].expand_as(view)], tmp_path / "views.pt")
    parts, dim = read_file(locate(tmp_path / "views.pt")).tree, rng.randrange(dims)
    whole = torch.cat([view, view, view[:1].expand_as(view)], dim)
    joined = lazy.concatenate(parts, dim)
    for tensor, expected in (
        (joined, whole),
        (lazy.Span(lazy.Chain([joined]), whole.shape[::-1]), whole.reshape(whole.shape[::-1])),
    ):
        offsets = [rng.randrange(size) for size in expected.shape]
        sizes = [rng.randint(1, size - offset) for size, offset in zip(expected.shape, offsets, strict=True)]
        box = tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))
        assert torch.equal(tensor.read(offsets, sizes), expected[box])
        start = rng.randrange(expected.numel())
        run = tensor.run(start, expected.numel() - start).view(np.float32)
        assert torch.equal(torch.from_numpy(run), expected.reshape(-1)[start:])
