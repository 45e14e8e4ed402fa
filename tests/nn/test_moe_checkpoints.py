"""`load` and `save` move the experts of a MOELayer between numbers of ranks, and into and out of FSDP."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import compat.nn
from compat.checkpoint import load, save
from tests.nn.data_parallel.fsdp.harness import adam, on_ranks
from tests.nn.test_moe import EXPERTS, FEATURES, Model, expert, in_fsdp, train

EXACT = {"rtol": 0, "atol": 0}


def plain(lib):
    """Averages the gradients of everything but the experts."""
    model = Model(lib)
    for parameter in model.parameters():
        if not hasattr(parameter, "expert"):
            parameter.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad.div_(dist.get_world_size())))
    return model


def experts_of(model):
    """This rank's experts, each as a state dict."""
    return [{key: value.clone() for key, value in one.state_dict().items()} for one in model.moe.experts]


def joined(per_rank):
    return [one for experts in per_rank for one in experts]


def numbers_in(path):
    """A file's weights and optimizer state, as a model of one process without a MOELayer gets them."""
    moe = nn.ModuleDict(
        {
            "gate": nn.ModuleDict({"wg": nn.Linear(FEATURES, EXPERTS, bias=False)}),
            "experts": nn.ModuleList(map(expert, range(EXPERTS))),
        }
    )
    model = nn.ModuleDict({"first": nn.Linear(FEATURES, FEATURES), "moe": moe})
    optimizer = adam(model.parameters())
    load(path, model, optimizer)
    assert len(optimizer.state) == len(list(model.parameters()))
    return experts_of(model), model.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.parametrize(
    ("suffix", "stops"),
    [
        (".pt", [(2, in_fsdp), (4, plain), (1, in_fsdp), (2, plain)]),
        pytest.param("", [(2, plain), (4, in_fsdp), (1, plain), (2, in_fsdp)], marks=pytest.mark.slow),
    ],
    ids=["pt", "dcp"],
)
def test_experts_move_between_numbers_of_ranks(tmp_path, suffix, stops):
    def visit(build, source, untouched, trained):
        model = build(compat.nn)
        optimizer = adam(model.parameters())
        if source is not None:
            load(source, model, optimizer)
            save(untouched, model, optimizer)
        at_start = experts_of(model)
        train(model, optimizer, range(1))
        save(trained, model, optimizer)
        return at_start, experts_of(model)

    source = None
    for number, (world_size, build) in enumerate(stops):
        paths = source, tmp_path / f"untouched{number}{suffix}", tmp_path / f"trained{number}{suffix}"
        results = on_ranks(lambda rank, build=build, paths=paths: visit(build, *paths), world_size)
        at_start, at_end = map(joined, zip(*results, strict=True))
        if source is not None:
            torch.testing.assert_close(at_start, numbers_in(source)[0], **EXACT)
            torch.testing.assert_close(numbers_in(paths[1]), numbers_in(source), **EXACT)
        source = paths[2]
        torch.testing.assert_close(at_end, numbers_in(source)[0], **EXACT)
