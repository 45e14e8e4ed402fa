"""MOELayer and Top2Gate, against real fairscale and against experts that are called one token at a time."""

import copy
import importlib

import pytest
import torch
import torch.distributed as dist
from torch import nn

import compat.nn
from compat.nn import MOELayer, Top2Gate
from compat.nn.moe.top2gate import top2gating
from tests.nn.data_parallel.fsdp.harness import CLOSE, adam, library, on_ranks

FEATURES, EXPERTS = 6, 4


def expert(number):
    torch.manual_seed(100 + number)
    return nn.Sequential(nn.Linear(FEATURES, 5), nn.Tanh(), nn.Linear(5, FEATURES))


class Model(nn.Module):
    """The same four experts on any number of ranks. With `own_group`, each of them has an FSDP wrapper."""

    def __init__(self, lib, own_group=None, group=None, **options):
        super().__init__()
        count = EXPERTS // dist.get_world_size(group)
        experts = [expert(dist.get_rank(group) * count + index) for index in range(count)]
        torch.manual_seed(0)
        self.first = nn.Linear(FEATURES, FEATURES)
        self.moe = lib.MOELayer(lib.Top2Gate(FEATURES, EXPERTS), nn.ModuleList(experts), group)
        if own_group is not None:
            for index, plain in enumerate(experts):
                self.moe.experts[index] = lib.FullyShardedDataParallel(plain, process_group=own_group, **options)

    def forward(self, x):
        x = self.first(x)
        return (x + self.moe(x)).square().mean() + self.moe.l_aux


def group_of_this_rank():
    return dist.new_subgroups(1)[0]


def in_fsdp(lib, **options):
    return lib.FullyShardedDataParallel(Model(lib, group_of_this_rank(), **options), **options)


def train(model, optimizer, steps, device="cpu"):
    losses = []
    for step in steps:
        torch.manual_seed(10 * step + dist.get_rank())
        optimizer.zero_grad()
        losses.append(model(torch.randn(4, 3, FEATURES).to(device)))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(("tokens", "experts", "bias"), [(12, 4, 0), (24, 6, 3), (8, 8, 200), (3, 1, 0), (4, 2, 1)])
def test_the_gate_routes_as_fairscales(tokens, experts, bias, dtype):
    def route(gating):
        torch.manual_seed(0)
        logits = (torch.randn(tokens, experts) + torch.linspace(0, bias, experts)).to(dtype).requires_grad_()
        loss, weights, mask = gating(logits)
        (loss + (weights * torch.rand_like(weights)).sum()).backward()
        return loss, weights, mask, logits.grad, torch.rand(1)

    theirs = importlib.import_module("fairscale.nn.moe.top2gate").top2gating
    torch.testing.assert_close(route(top2gating), route(theirs), **CLOSE)


def run_both_forms(name, resume=None):
    lib, results = library(name), {}
    for form, build in {"plain": Model, "fsdp": in_fsdp}.items():
        model = build(lib)
        optimizer = adam(model.parameters())
        if resume is None:
            train(model, optimizer, range(2))
        else:
            weights, state = resume[dist.get_rank()][form]["saved"]
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
        saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        results[form] = {"saved": saved, "losses": train(model, optimizer, range(2, 4)), "end": model.state_dict()}
    return results


def test_training_and_files_equal_fairscales():
    theirs = on_ranks(lambda rank: run_both_forms("fairscale"), 2)
    ours = on_ranks(lambda rank: run_both_forms("compat"), 2)
    resumed = on_ranks(lambda rank: run_both_forms("compat", theirs), 2)
    resumed_by_them = on_ranks(lambda rank: run_both_forms("fairscale", ours), 2)
    for results in (ours, resumed, resumed_by_them):
        torch.testing.assert_close(numbers(results), numbers(theirs), **CLOSE)


def numbers(results):
    return [
        (run["saved"][0], run["saved"][1]["state"], run["losses"], run["end"]) for r in results for run in r.values()
    ]


def check_each_token_meets_its_experts(group):
    layer = Model(compat.nn, group=group).moe
    everyones = [expert(number) for number in range(EXPERTS)]
    torch.manual_seed(dist.get_rank())
    x = torch.randn(4, 2, FEATURES, requires_grad=True)
    with torch.random.fork_rng():
        shares = layer.gate(x.flatten(0, 1))[1].sum(dim=2)
    expected = sum(shares[:, number, None] * one(x.flatten(0, 1)) for number, one in enumerate(everyones)).view_as(x)
    output = layer(x)
    torch.testing.assert_close(output, expected, **CLOSE)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (output, expected)), **CLOSE)


def check_misuse():
    layer = Model(compat.nn).moe
    assert all(getattr(p, "expert", False) == name.startswith("experts.") for name, p in layer.named_parameters())
    x = torch.ones(4, 1, FEATURES)
    for inputs, words in [((x, x), "one tensor"), ((x[0],), "of shape"), ((x[:3],), "sequences"), ((x[:2],), "tokens")]:
        with pytest.raises(AssertionError, match=words):
            layer(*inputs)
    with pytest.raises(RuntimeError, match="routes to 4 experts, and the group has 1 on each of 2 ranks"):
        MOELayer(Top2Gate(FEATURES, EXPERTS), expert(0))(x)


def check_low_precision():
    expected = train(model := in_fsdp(compat.nn), adam(model.parameters()), range(2))
    model = in_fsdp(compat.nn, mixed_precision=True, compute_dtype=torch.bfloat16)
    losses = train(model, adam(model.parameters()), range(2))
    assert losses.dtype == torch.bfloat16
    torch.testing.assert_close(losses.float(), expected, rtol=0.05, atol=0)


@pytest.mark.slow
def test_on_accelerators(accelerators):
    def run(device):
        models = Model(compat.nn).to(device), in_fsdp(compat.nn).to(device)
        return [train(model, adam(model.parameters()), range(2), device).cpu() for model in models]

    losses = accelerators.run(lambda rank, device: run(device))
    assert all(loss.isfinite().all() for both in losses for loss in both)
    if accelerators.are_simulated:  # a GPU draws other second experts than the CPU
        torch.testing.assert_close(losses, on_ranks(lambda rank: run("cpu"), 2), **CLOSE)


def test_on_two_ranks():
    def on_rank(rank):
        check_each_token_meets_its_experts(None)
        check_each_token_meets_its_experts(group_of_this_rank())
        check_misuse()
        check_low_precision()

    on_ranks(on_rank, 2)
