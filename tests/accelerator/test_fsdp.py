"""FullyShardedDataParallel on accelerators, against one process on the CPU."""

import contextlib
import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from compat.nn import FullyShardedDataParallel as FSDP
from compat.nn import checkpoint_wrapper
from compat.optim.grad_scaler import ShardedGradScaler
from tests.nn.data_parallel.fsdp.harness import (
    CLOSE,
    Model,
    adam,
    assert_same_weights,
    loss,
    mean_loss,
    train,
    trained_plainly,
    wrapped,
)

SETUPS = [
    {},
    {"flatten_parameters": False},
    {"cpu_offload": True},
    {"cpu_offload": True, "flatten_parameters": False, "reshard_after_forward": False},
    {"state_dict_device": "cpu"},
]


def all_ranks():
    return range(dist.get_world_size())


def loss_on(device):
    return lambda model, step: loss(model, step, dist.get_rank(), device)


def from_first_rank(value, device):
    box = [value]
    with torch.accelerator.device_index(device.index):
        dist.broadcast_object_list(box, 0)
    return box[0]


def builders(device):
    """Moved before it is wrapped, and after. A CPU model says nothing of its device, so that one is told."""
    rank = dist.get_rank()
    return [
        lambda **options: wrapped(FSDP, Model(seed=rank).to(device), sync_module_states=True, **options),
        lambda **options: wrapped(FSDP, **options).to(device),
        lambda **options: wrapped(FSDP, Model(seed=rank), sync_module_states=True, compute_device=device, **options).to(
            device
        ),
    ]


def trains_saves_and_resumes(build, options, device, expected):
    current = torch.accelerator.current_device_index()
    model = build(**options)
    optimizer = adam(model.parameters())
    assert model.compute_device == device
    assert_same_weights(model, Model())
    if model.flatten_parameters:
        model.gather_full_optim_state_dict(optimizer)
    train(model, optimizer, [0], loss_on(device))
    assert {p.grad.device.type for p in model.parameters()} == {"cpu" if model.cpu_offload else device.type}

    whole, own_state = model.state_dict(), copy.deepcopy(optimizer.state_dict())
    is_on_cpu = model.cpu_offload or "state_dict_device" in options
    assert {tensor.device.type for tensor in whole.values()} == {"cpu" if is_on_cpu else device.type}
    if model.flatten_parameters:
        gathered = from_first_rank(model.gather_full_optim_state_dict(optimizer), device)
        own_state = model.get_shard_from_optim_state_dict(gathered)

    torch.accelerator.set_device_index(current)
    resumed = build(**options)
    optimizer = adam(resumed.parameters())
    resumed.load_state_dict(whole)
    optimizer.load_state_dict(own_state)
    train(resumed, optimizer, [1], loss_on(device))
    assert_same_weights(resumed, expected)
    torch.accelerator.set_device_index(current)


def test_training_saving_and_resuming(accelerators):
    def scenario(rank, device):
        expected = trained_plainly(range(2), ranks=all_ranks())
        for build, options in zip(itertools.cycle(builders(device)), SETUPS, strict=False):
            trains_saves_and_resumes(build, options, device, expected)

    accelerators.run(scenario, selects_device=False)


@pytest.mark.slow
@pytest.mark.parametrize("selects_device", [True, False])
def test_every_setup_with_every_way_to_the_device(accelerators, selects_device):
    def scenario(rank, device):
        expected = trained_plainly(range(2), ranks=all_ranks())
        for build in builders(device):
            for options in SETUPS:
                trains_saves_and_resumes(build, options, device, expected)

    accelerators.run(scenario, selects_device=selects_device)


def accumulates_scales_and_clips(rank, device):
    plain = Model()
    optimizer, norms = adam(plain.parameters()), []
    for step in range(2):
        optimizer.zero_grad()
        sum(mean_loss(plain, 3 * step + index, all_ranks()) for index in range(3)).backward()
        norms.append(nn.utils.clip_grad_norm_(plain.parameters(), 0.5))
        optimizer.step()

    for options in SETUPS[:4]:
        model = Model()
        checkpoint_wrapper(model.blocks[1], offload_to_cpu=True)
        model = wrapped(FSDP, model, **options).to(device)
        optimizer, scaler = adam(model.parameters()), ShardedGradScaler(init_scale=64)
        for step in range(2):
            optimizer.zero_grad()
            for index in range(3):
                with model.no_sync() if index == 0 else contextlib.nullcontext():
                    scaler.scale(loss(model, 3 * step + index, rank, device)).backward()
            scaler.unscale_(optimizer)
            torch.testing.assert_close(model.clip_grad_norm_(0.5).cpu(), norms[step])
            scaler.step(optimizer)
            scaler.update()
        assert_same_weights(model, plain)


def mixed_precision_averages_the_gradients_of_a_narrow_model(rank, device):
    options = {"mixed_precision": True, "compute_dtype": torch.bfloat16, "fp32_reduce_scatter": True}
    narrow = Model().to(device, torch.bfloat16)
    gradients = [torch.autograd.grad(loss(narrow, 0, other, device), narrow.parameters()) for other in all_ranks()]
    expected = Model()
    for parameter, per_rank in zip(expected.parameters(), zip(*gradients, strict=True), strict=True):
        parameter.data -= torch.stack(per_rank).float().mean(0).cpu()
    for offloads in (False, True):
        model = wrapped(FSDP, cpu_offload=offloads, **options).to(device)
        train(model, torch.optim.SGD(model.parameters(), lr=1.0), [0], loss_on(device))
        weights = model.state_dict()
        for name, parameter in expected.named_parameters():
            torch.testing.assert_close(weights[name].cpu(), parameter.detach(), **CLOSE)


def summoning_and_evaluating(rank, device):
    plain = Model().eval()
    nn.init.constant_(plain.blocks[0].up.bias, 0.25)
    for options in SETUPS[:4]:
        model = wrapped(FSDP, **options).to(device).eval()
        with model.summon_full_params():
            nn.init.constant_(model.blocks[0].up.bias, 0.25)
        with torch.inference_mode():
            for step in range(2):
                torch.testing.assert_close(loss(model, step, rank, device).cpu(), loss(plain, step, rank))


class WithEmptyWrappers(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        torch.manual_seed(0)
        self.drop, self.layer = wrap(nn.Dropout(0.0)), wrap(nn.Linear(5, 7))
        self.register_buffer("gain", torch.ones(7))

    def forward(self, inputs):
        return self.layer(self.drop(inputs)) * self.gain


def wrappers_without_parameters(rank, device):
    def compute(model, step, device="cpu"):
        return model(torch.ones(2, 5, device=device)).square().sum()

    plain = WithEmptyWrappers(lambda module: module)
    train(plain, adam(plain.parameters()), range(2), compute)
    for offloads in (False, True):
        model = WithEmptyWrappers(lambda module, offloads=offloads: FSDP(module, cpu_offload=offloads))
        model = FSDP(model, cpu_offload=offloads).to(device)
        train(model, adam(model.parameters()), range(2), lambda model, step: compute(model, step, device))
        assert_same_weights(model, plain)


def moves_between_steps(rank, device):
    model = wrapped(FSDP).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(2):
        train(model, optimizer, [step], loss_on(device))
        model.cpu()
        weights = model.state_dict()
        model.to(device)
    plain = Model()
    train(plain, torch.optim.SGD(plain.parameters(), lr=0.1), range(2), lambda m, step: mean_loss(m, step, all_ranks()))
    torch.testing.assert_close(dict(weights), dict(plain.state_dict()), **CLOSE)


def fused_adam_steps_offloaded_shards_under_a_scaler(rank, device):
    model = wrapped(FSDP, cpu_offload=True).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, weight_decay=0.1, fused=True)
    scaler = ShardedGradScaler(init_scale=64)
    for step in range(3):
        optimizer.zero_grad()
        scaler.scale(loss(model, step, rank, device) * (torch.inf if step == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_same_weights(model, trained_plainly([0, 2], ranks=all_ranks()))


def the_device_is_done_with_offloaded_shards_when_a_pass_returns(rank, device):
    model, inputs = FSDP(nn.Linear(4, 4), cpu_offload=True).to(device), torch.ones(4, device=device)
    with mock.patch.object(torch.accelerator, "synchronize", wraps=torch.accelerator.synchronize) as synchronize:
        output = model(inputs)
        assert synchronize.call_args_list == [mock.call(device)]
        output.sum().backward()
        assert synchronize.call_args_list == [mock.call(device)] * 2


def test_habits(accelerators):
    def scenario(rank, device):
        wrappers_without_parameters(rank, device)  # first, while no forward pass has selected the device
        accumulates_scales_and_clips(rank, device)
        mixed_precision_averages_the_gradients_of_a_narrow_model(rank, device)
        summoning_and_evaluating(rank, device)
        moves_between_steps(rank, device)
        fused_adam_steps_offloaded_shards_under_a_scaler(rank, device)
        the_device_is_done_with_offloaded_shards_when_a_pass_returns(rank, device)

    accelerators.run(scenario, selects_device=False)


@pytest.mark.slow
def test_one_rank(accelerators):
    def scenario(rank, device):
        expected = trained_plainly(range(2), ranks=all_ranks())
        for options in SETUPS:
            trains_saves_and_resumes(builders(device)[1], options, device, expected)
        accumulates_scales_and_clips(rank, device)

    accelerators.run(scenario, 1)


@pytest.mark.slow
def test_hybrid_sharding(accelerators):
    def scenario(rank, device):
        shard, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
        replicate, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        expected = trained_plainly(range(2), ranks=all_ranks())
        for options in SETUPS[:3]:
            torch.accelerator.set_device_index(0)
            model = builders(device)[0](process_group=(shard, replicate), **options)
            train(model, adam(model.parameters()), range(2), loss_on(device))
            assert_same_weights(model, expected)

    accelerators.run(scenario, 4, selects_device=False)
