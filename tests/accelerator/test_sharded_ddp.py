"""OSS, ShardedDataParallel and the scalers on accelerators, against one process on the CPU."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from compat.nn import ShardedDataParallel
from compat.optim import OSS
from compat.optim.grad_scaler import ShardedGradScaler
from compat.optim.utils import broadcast_object
from tests.optim.harness import Net, assert_close, batch, loss_of

SETTINGS = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
MODES = [{}, {"shard_gradients": True}, {"shard_gradients": True, "reduce_buffer_size": 0}]


def with_extras(model):
    """A frozen parameter, and a buffer that each rank changes."""
    model.first.bias.requires_grad_(False)
    model.register_buffer("seen", torch.tensor(dist.get_rank()))
    return model


def repeats(step, rank):
    """The middle layer is used on some ranks, and then on none."""
    return [rank % 2, 0, 1][step]


def trained_plainly():
    twin, ranks = with_extras(Net()), range(dist.get_world_size())
    optimizer = torch.optim.SGD(twin.parameters(), **SETTINGS)
    for step in range(3):
        optimizer.zero_grad()
        for micro_batch in (step, step + 10):
            (
                sum(loss_of(twin, micro_batch, rank, repeats=repeats(step, rank)) for rank in ranks) / len(ranks)
            ).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.3)
        optimizer.step()
    return twin, optimizer


def train(wrapper, optimizer, device):
    scaler, rank = ShardedGradScaler(), dist.get_rank()

    def backward(step, micro_batch):
        output = wrapper(batch(micro_batch, rank).to(device), repeats=repeats(step, rank))
        scaler.scale((output - 0.3).square().mean()).backward()

    for step in range(3):
        optimizer.zero_grad()
        with wrapper.no_sync():
            backward(step, step)
        backward(step, step + 10)
        scaler.unscale_(optimizer)
        optimizer.clip_grad_norm(0.3)
        scaler.step(optimizer)
        scaler.update()
        optimizer.load_state_dict(optimizer.state_dict(all_ranks=True))


def trains_and_consolidates(rank, device):
    twin, plain = trained_plainly()
    for options in MODES:
        for moves_late in (False, True):
            model = with_extras(Net(seed=rank))
            if not moves_late:
                model.to(device)
            optimizer = OSS(model.parameters(), **SETTINGS)
            wrapper = ShardedDataParallel(model.to(device), optimizer, **options)
            train(wrapper, optimizer, device)
            assert_close([p.cpu() for p in model.parameters()], list(twin.parameters()))
            assert model.seen.item() == 0
            optimizer.consolidate_state_dict(recipient_rank=1)
            if rank == 1:
                assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"])


def sends_in_float16(rank, device):
    for options in MODES[:2]:
        model = nn.Linear(1, 1, bias=False).to(device)
        optimizer = OSS(model.parameters(), lr=1.0, broadcast_fp16=True)
        wrapper = ShardedDataParallel(model, optimizer, reduce_fp16=True, reduce_buffer_size=0, **options)
        nn.init.constant_(model.weight, 10 + 2**-16)
        wrapper(torch.tensor([3 + 2**-16], device=device)).backward()
        optimizer.step()
        assert model.weight.item() == 7


def broadcasts_objects(rank, device):
    received = broadcast_object({"step": torch.tensor([rank + 5])}, 0, dist.group.WORLD, device)
    assert received["step"].item() == 5
    assert rank == 0 or received["step"].device == device


@pytest.mark.parametrize("selects_device", [pytest.param(True, marks=pytest.mark.slow), False])
def test_oss_and_sharded_ddp(accelerators, selects_device):
    def scenario(rank, device):
        trains_and_consolidates(rank, device)
        sends_in_float16(rank, device)
        broadcasts_objects(rank, device)
        assert torch.accelerator.current_device_index() == (rank if selects_device else 0)
        if accelerators.are_simulated:
            assert torch.get_device_module(device).pair_communicators() == 0

    accelerators.run(scenario, 3 if selects_device else 2, selects_device=selects_device)


def test_a_model_that_moves_after_it_was_wrapped(accelerators):
    def scenario(rank, device):
        twin, _ = trained_plainly()
        for options in MODES:
            model = with_extras(Net(seed=rank))
            optimizer = OSS(model.parameters(), **SETTINGS)
            wrapper = ShardedDataParallel(model, optimizer, **options).to(device)
            train(wrapper, optimizer, device)
            assert_close([p.cpu() for p in model.parameters()], list(twin.parameters()))

    accelerators.run(scenario)
