"""What scripts do with parameters and gradients, although torch computes with hidden ones."""

import pytest
import torch
from torch import nn

from compat.nn import FullyShardedDataParallel as FSDP
from tests.nn.data_parallel.fsdp.harness import CLOSE, WORLD, assert_same_weights, no_warnings, on_ranks

RANKS = range(WORLD)


def plain(first=nn.Linear):
    torch.manual_seed(0)
    return nn.Sequential(first(4, 5), nn.Tanh(), nn.Linear(5, 2))


def sharded(model, **options):
    model[0] = FSDP(model[0], **options)
    return FSDP(model, **options)


def loss(model, rank):
    return model(torch.linspace(-1, rank, 4)).square().sum()


def step(*models):
    for model in models:
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        model.zero_grad()


def hooks_run_once_and_their_results_count(rank, **options):
    model, reference, announced = sharded(plain(), **options), plain(), []
    for parameter in [*model.parameters(), *reference.parameters()]:
        parameter.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: announced.append(p.grad.shape))
    for _ in range(2):
        loss(model, rank).backward()
        for other in RANKS:
            loss(reference, other).backward()
        for parameter in reference.parameters():
            parameter.grad /= WORLD
        step(model, reference)
    assert_same_weights(model, reference)
    assert sorted(announced) == sorted([parameter.shape for parameter in model.parameters()] * 2)


def backward_takes_shards_as_inputs(rank, **options):
    inner, reference = plain(), plain()
    model = sharded(inner, **options)
    loss(model, rank).backward(inputs=list(inner[0].parameters()))
    (sum(loss(reference, other) for other in RANKS) / WORLD).backward(inputs=list(reference[0].parameters()))
    step(model, reference)
    assert_same_weights(model, reference)
    with pytest.raises(RuntimeError, match="cannot return the gradients of sharded parameters"):
        torch.autograd.grad(loss(model, rank), list(model.parameters()), allow_unused=True)


def ranks_evaluate_unevenly_and_see_writes(rank, **options):
    model, reference, student = sharded(plain(), reshard_after_forward=False, **options).eval(), plain(), FSDP(plain())

    @torch.no_grad()
    def evaluate():
        for index in range(rank + 1):
            torch.testing.assert_close(loss(model, index), loss(reference, index), **CLOSE)

    evaluate()
    for parameter in [*model.parameters(), *reference.parameters()]:
        parameter.data.mul_(0.9)
    evaluate()
    loss(student, rank).backward()
    if rank == 0:  # after training, a write on a single rank counts too
        model.module[0].params[0].data[0] = 3
    reference[0].weight.data[0, 0] = 3
    evaluate()


class Limited(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.weight.limit = 0.9  # above every value

    def forward(self, x):
        with torch.no_grad():
            self.weight.clamp_(max=self.weight.limit)
        return super().forward(x)


def unflattened_modules_see_ordinary_parameters(rank):
    model, reference = plain(Limited), plain()
    if hasattr(torch.jit, "script"):  # torch 2.16 has no TorchScript
        model[2] = torch.jit.script(model[2])
    model = sharded(model, flatten_parameters=False)
    loss(torch.compile(model, backend="eager"), rank).backward()
    (sum(loss(reference, other) for other in RANKS) / WORLD).backward()
    step(model, reference)
    assert_same_weights(model, reference)


def changes_after_wrapping_are_not_ignored(rank):
    inner = plain()
    model = FSDP(inner)
    with pytest.raises(RuntimeError, match=r"0\.weight is sharded"):
        inner[0].weight.data = torch.ones(5, 4)
    with pytest.raises(RuntimeError, match="frozen or trained as a whole"):
        inner[0].weight.requires_grad_(False)
    inner.append(nn.Linear(2, 2))
    with pytest.warns(UserWarning, match=r"3\.weight.*added after wrapping"):
        loss(model, rank).backward()
    inner[0].weight = nn.Parameter(torch.ones(5, 4))
    for use in (model.state_dict, lambda: loss(model, rank)):
        with pytest.raises(RuntimeError, match=r"0\.weight was replaced"):
            use()


def test_habits():
    def scenario(rank):
        for flatten in (True, False):
            with no_warnings():
                hooks_run_once_and_their_results_count(rank, flatten_parameters=flatten)
                backward_takes_shards_as_inputs(rank, flatten_parameters=flatten)
                ranks_evaluate_unevenly_and_see_writes(rank, flatten_parameters=flatten)
        unflattened_modules_see_ordinary_parameters(rank)
        changes_after_wrapping_are_not_ignored(rank)

    on_ranks(scenario)
