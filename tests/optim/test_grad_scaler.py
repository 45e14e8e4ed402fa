"""The gradient scalers: which ranks skip a step that overflows, and that scaling changes no result."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from compat.optim import OSS, GradScaler
from compat.optim.grad_scaler import ShardedGradScaler
from tests.optim.harness import Net, Scenarios, assert_same_weights, loss_of

scenario = Scenarios()


def step(scaler, optimizer, weight, slope):
    optimizer.zero_grad()
    scaled = scaler.scale((weight.float() * slope).sum())
    if slope:
        scaled.backward()
    scaler.step(optimizer)
    scaler.update()


@scenario
def all_ranks_skip_together(rank):
    for fused in (False, True):
        weight = nn.Parameter(torch.ones(2))
        optimizer, scaler = torch.optim.SGD([weight], lr=0.5, fused=fused), ShardedGradScaler(8.0, growth_interval=1)
        step(scaler, optimizer, weight, [1.0, float("inf"), 0.0][rank])  # the last rank has no gradient at all
        assert (weight.tolist(), scaler.get_scale()) == ([1, 1], 4)
        step(scaler, optimizer, weight, 1.0)
        assert (weight.tolist(), scaler.get_scale()) == ([0.5, 0.5], 8)


@scenario
def only_the_group_skips(rank):
    groups = [dist.new_group([0, 1]), dist.new_group([2])]
    weight, scaler = nn.Parameter(torch.ones(1)), ShardedGradScaler(8.0, process_group=groups[rank // 2])
    step(scaler, torch.optim.SGD([weight], lr=0.5), weight, float("nan") if rank == 0 else 1.0)
    assert weight.item() == [1, 1, 0.5][rank]


@scenario
def scaling_leaves_oss_training_unchanged(rank):
    models = Net(), Net()
    for model, enabled in zip(models, (True, False), strict=True):
        optimizer, scaler = OSS(model.parameters(), lr=0.1), ShardedGradScaler(enabled=enabled)
        scaler.scale(loss_of(model, 0, 0)).backward()
        scaler.unscale_(optimizer)
        optimizer.clip_grad_norm(0.1)
        scaler.step(optimizer)
        scaler.update()
    assert_same_weights(*models)


@pytest.mark.parametrize("name", scenario.functions)
def test_sharded_grad_scaler(name):
    scenario.check(name)


@pytest.mark.parametrize("scaler_class", [GradScaler, ShardedGradScaler])
def test_float16_gradients_without_a_process_group(scaler_class):
    weight = nn.Parameter(torch.ones(1, dtype=torch.float16))
    step(scaler_class(8.0), torch.optim.SGD([weight], lr=0.5), weight, 1.0)
    assert weight.item() == 0.5


def test_state_dict_is_torchs():
    scaler, saved = ShardedGradScaler(), torch.amp.GradScaler("cpu", init_scale=32.0).state_dict()
    scaler.load_state_dict(saved)
    scaler.load_state_dict({})
    assert scaler.state_dict() == saved
