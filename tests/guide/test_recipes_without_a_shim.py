"""The recipes for OffloadModel, SlowMo and Adam train as their fairscale side does, and resume from its file."""

import contextlib
import importlib
import sys
import types

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from compat.testing import run_ranks
from tests.guide.pages import blocks_in, text_of

CLOSE = {"rtol": 0, "atol": 2e-6}
OFFLOAD, SLOWMO, ADAM = (blocks_in(text_of("recipes.md", name)) for name in ("OffloadModel", "SlowMo", "Adam"))


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def script(*blocks, device="cpu", seed=0, **names):
    """The variables of a script that builds a model and then runs the blocks."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6), nn.Linear(6, 5), nn.Linear(5, 3))
    scope = {"torch": torch, "model": model, "device": torch.device(device), **names}
    for block in blocks:
        exec(block, scope)
    return types.SimpleNamespace(**scope)


def train(run, steps, *, rank=0):
    for step in steps:
        torch.manual_seed(step * (1 + 100 * rank))  # the first batch is the same on every rank
        inputs, targets = torch.randn(8, 4).to(run.device), torch.randn(8, 3).to(run.device)
        run.optimizer.zero_grad()
        nn.functional.mse_loss(run.model(inputs), targets).backward()
        run.optimizer.step()
        if hasattr(run, "after_step"):
            run.after_step(step + 1)
    return [(p.to_local() if isinstance(p, DTensor) else p).detach().cpu().clone() for p in run.model.parameters()]


def train_and_save_halfway(run):
    train(run, range(3))
    torch.save({"model": run.model.state_dict(), "optimizer": run.optimizer.state_dict()}, "last.pt")
    return train(run, range(3, 6))


def train_fresh_and_resumed(recipe, **names):
    _, after, resume = recipe
    return train(script(after, **names), range(6)), train(script(after, resume, seed=1, **names), range(3, 6))


def pretend_to_have_cuda():
    """Enough for fairscale's CUDA-only classes to run on the CPU. Call it in a rank that runs nothing else."""
    importlib.import_module("fairscale.experimental.nn")
    for name in ("Stream", "stream", "device"):
        setattr(torch.cuda, name, lambda *args, **kwargs: contextlib.nullcontext())
    torch.cuda.synchronize = lambda: None
    torch.cuda.IntTensor = torch.IntTensor
    torch.Tensor.cuda = torch.Tensor.pin_memory = lambda self: self


def train_with_offload_model(rank):
    pretend_to_have_cuda()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        run = script(OFFLOAD[0])
    return train_and_save_halfway(run)


def test_offload_model():
    (expected,) = run_ranks(train_with_offload_model, 1)
    (results,) = run_ranks(lambda rank: train_fresh_and_resumed(OFFLOAD), 1)
    torch.testing.assert_close(results, (expected, expected), **CLOSE)


@pytest.mark.slow
def test_offloaded_layers_wait_on_the_cpu(accelerators):
    def on_rank(rank, device):
        run = script(OFFLOAD[1], device=device)
        weights = train(run, range(2))
        assert {p.to_local().device.type for p in run.model.parameters()} == {"cpu"}
        return weights

    plain = script("optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)")
    torch.testing.assert_close(accelerators.run(on_rank, 1), [train(plain, range(2))], **CLOSE)


@pytest.mark.parametrize(("world_size", "ranks_per_node"), [(2, 1), pytest.param(4, 2, marks=pytest.mark.slow)])
def test_slowmo(world_size, ranks_per_node):
    def on_rank(rank):
        ours = script(SLOWMO[1], ranks_per_node=ranks_per_node)
        weights = train(ours, range(100), rank=rank)
        pretend_to_have_cuda()
        theirs = script(SLOWMO[0], ranks_per_node=ranks_per_node)
        torch.testing.assert_close(weights, train(theirs, range(100), rank=rank), **CLOSE)
        assert list(ours.model.state_dict()) == list(theirs.model.state_dict())

    run_ranks(on_rank, world_size)


def adam_kernel(size, flag, tensors, lr, beta1, beta2, eps, scale, state_scale, overflow, step, mode, corrects, decay):
    """The arithmetic of fairscale's CUDA kernel, in full precision and with the default options."""
    rate = lr * (1 - beta2**step) ** 0.5 / (1 - beta1**step)
    for weight, mean, square, gradient in zip(*tensors, strict=True):
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient.square(), 1 - beta2)
        weight.sub_(rate * (mean / (square.sqrt() + eps) + decay * weight))


def train_with_fairscales_adam(rank):
    pretend_to_have_cuda()
    sys.modules["fairscale"].fused_adam_cuda = types.SimpleNamespace(adam=adam_kernel)
    module = importlib.reload(importlib.import_module("fairscale.optim.adam"))
    module._MultiDeviceReplicator = lambda flag: types.SimpleNamespace(get=lambda _: flag, _per_device_tensors={})
    sys.modules["fairscale.optim"].Adam = module.Adam
    return train_and_save_halfway(script(ADAM[0]))


def test_adam():
    (expected,) = run_ranks(train_with_fairscales_adam, 1)
    torch.testing.assert_close(train_fresh_and_resumed(ADAM), (expected, expected), **CLOSE)
