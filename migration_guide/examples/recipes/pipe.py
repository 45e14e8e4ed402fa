"""Pipe becomes `torch.distributed.pipelining`, with a process for each partition.

The schedule runs the backward pass too, and its micro-batches must all have one shape. It recomputes nothing: for that,
see checkpoint_wrapper.py. A stage takes a tuple as separate arguments, which is also how a stashed tensor travels on.
"""

import torch
import torch.distributed as dist
from fairscale.nn import Pipe
from fairscale.nn.pipe.skip import Namespace, pop, skippable, stash, verify_skippables
from fairscale.nn.pipe.skip.skippable import Skippable
from fairscale.nn.pipe.skip.tracker import SkipTracker, current_skip_tracker, use_skip_tracker
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from toy import ADAM, batch, network

BALANCE = [2, 2]


def train_stage(stage, optimizer, steps):
    rank, loss_fn = dist.get_rank(), nn.MSELoss()
    schedule = ScheduleGPipe(PipelineStage(stage, rank, len(BALANCE), torch.device("cpu")), 2, loss_fn=loss_fn)
    for index in steps:
        optimizer.zero_grad()
        if rank == 0:
            schedule.step(batch(index, rank=0))
        else:
            schedule.step(target=batch(index, rank=1) if rank == len(BALANCE) - 1 else None)
        optimizer.step()
    return [parameter.detach() for parameter in stage.parameters()]


def train_pipe(model, optimizer, steps):
    for index in steps:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch(index, rank=0).to(model.devices[0])), batch(index, rank=1)).backward()
        optimizer.step()
    return [parameter.detach() for parameter in model.partitions[dist.get_rank()].parameters()]


def layers():
    first, second = network()
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh())


def before():
    model = Pipe(layers(), balance=BALANCE, devices=["cpu", "cpu"], chunks=2)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    train_pipe(model, optimizer, [0, 1])
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"pipe{dist.get_rank()}.pt")
    return train_pipe(model, optimizer, [2, 3])


def after():
    """Resume from the Pipe's file. Each rank takes its partition's weights, and its part of the optimizer's state."""
    rank, model = dist.get_rank(), layers()
    first = sum(BALANCE[:rank])
    skipped = len(list(model[:first].parameters()))
    model = model[first : first + BALANCE[rank]]
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)

    saved, prefix = torch.load(f"pipe{rank}.pt", map_location="cpu"), f"partitions.{rank}."
    model.load_state_dict({name: saved["model"][prefix + name] for name in model.state_dict()})
    moments = saved["optimizer"]["state"]
    positions = [index for index in optimizer.state_dict()["param_groups"][0]["params"] if index + skipped in moments]
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {i: moments[i + skipped] for i in positions}})
    return train_stage(model, optimizer, [2, 3])


def before_skip():
    @skippable(stash=["shortcut"])
    class Stash(nn.Module):
        def forward(self, inputs):
            yield stash("shortcut", inputs)
            return inputs.tanh()

    @skippable(pop=["shortcut"])
    class Pop(nn.Module):
        def forward(self, inputs):
            return inputs + (yield pop("shortcut"))

    (first, second), namespace = network(), Namespace()
    model = nn.Sequential(first, Stash().isolate(namespace), second, Pop().isolate(namespace))
    verify_skippables(model)
    assert isinstance(model[1], Skippable)
    with use_skip_tracker(SkipTracker()):  # outside a Pipe, a tracker holds what is stashed; tuples need none
        model(batch(0, rank=0))
        assert not current_skip_tracker().tensors
    model = Pipe(model, balance=BALANCE, devices=["cpu", "cpu"], chunks=2)
    return train_pipe(model, torch.optim.AdamW(model.parameters(), **ADAM), [0, 1])


def after_skip():
    class First(nn.Sequential):
        def forward(self, inputs):
            shortcut = super().forward(inputs)
            return shortcut.tanh(), shortcut  # any stage in between passes the second on

    class Last(nn.Sequential):
        def forward(self, inputs, shortcut):
            return super().forward(inputs) + shortcut

    stage = (First, Last)[dist.get_rank()](network()[dist.get_rank()])
    return train_stage(stage, torch.optim.AdamW(stage.parameters(), **ADAM), [0, 1])
