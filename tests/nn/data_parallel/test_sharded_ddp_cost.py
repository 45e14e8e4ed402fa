"""What ShardedDataParallel sends and holds with `shard_gradients`, and that it lets a program end."""

import contextlib
import gc
import warnings

import torch
import torch.distributed as dist
from torch import nn

from compat.testing import run_ranks
from tests.nn.traffic import GradientMemory, recorded_collectives
from tests.optim.harness import library

WIDTH, LAYERS = 32, 12


def stack():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))


def wrap(name, model, **options):
    oss, sharded_ddp = library(name)
    optimizer = oss(model.parameters(), lr=0.1)
    if name == "compat":
        options["shard_gradients"] = True
    return sharded_ddp(model, optimizer, **options), optimizer


def step(wrapper, optimizer, passes=1):
    wrapper.zero_grad()
    for index in range(passes):
        with wrapper.no_sync() if index < passes - 1 else contextlib.nullcontext():
            wrapper(torch.ones(2, WIDTH)).sum().backward()
    optimizer.step()


def test_it_sends_no_more_than_fairscale_besides_a_byte_for_each_parameter():

    def sent(name, size, passes):
        model = stack()
        model[0].requires_grad_(False)
        model.register_buffer("count", torch.zeros(3))
        pair = wrap(name, model, reduce_buffer_size=size)
        step(*pair)
        with recorded_collectives() as collectives:
            step(*pair, passes)
        return len(collectives), sum(collective.nbytes for collective in collectives)

    def scenario(rank):
        warnings.simplefilter("ignore")
        for size in (2**23, 2 * WIDTH**2, 0):
            for passes in (1, 3):
                ours, theirs = sent("compat", size, passes), sent("fairscale", size, passes)
                assert 0 < ours[0] <= theirs[0] + 1, (size, passes, ours, theirs)
                assert 0 < ours[1] <= theirs[1] + 2 * LAYERS, (size, passes, ours, theirs)

    run_ranks(scenario, 4)


class WithIdleHead(nn.Module):
    """Its last layer is never used, and would be the first to be sent."""

    def __init__(self):
        super().__init__()
        self.body, self.pooler = stack(), nn.Linear(WIDTH, WIDTH)

    def forward(self, inputs):
        return self.body(inputs)


def test_gradients_are_sent_and_freed_during_the_backward_pass():
    def scenario(rank):
        wrapper, optimizer = wrap("compat", WithIdleHead(), reduce_buffer_size=4 * WIDTH)
        step(wrapper, optimizer)
        memory, sent_before_the_end = GradientMemory(wrapper), []

        def let_messages_arrive(_):  # so that the figure is the same on a busy machine
            for bucket in wrapper._reducer._schedule._foreign:
                bucket._work.wait()

        for layer in wrapper.body:
            layer.weight.register_hook(let_messages_arrive)
        wrapper.body[0].weight.register_hook(lambda _: sent_before_the_end.append(len(collectives)))
        with recorded_collectives() as collectives:
            step(wrapper, optimizer)
        assert sent_before_the_end[0] >= LAYERS - 2
        own_layers, layer_bytes = -(-(LAYERS + 1) // 4), 4 * (WIDTH + 1) * WIDTH
        assert memory.peak_bytes <= (own_layers + 4) * layer_bytes

    run_ranks(scenario, 4)


def test_a_function_may_end_by_destroying_the_group(tmp_path):
    """With torch's DistributedDataParallel inside, about one attempt in four hung when the wrapper was collected."""

    def train_and_leave(rank, store, shards):
        dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=2)
        oss, sharded_ddp = library("compat")
        model = nn.Linear(WIDTH, 4)
        optimizer = oss(model.parameters(), lr=0.1)
        step(sharded_ddp(model, optimizer, shard_gradients=shards), optimizer)
        dist.all_gather([torch.zeros(1), torch.zeros(1)], torch.ones(1))
        dist.destroy_process_group()
        return model.bias.tolist()

    def scenario(rank):
        dist.barrier()
        dist.destroy_process_group()
        biases = [train_and_leave(rank, tmp_path / str(attempt), attempt % 2) for attempt in range(16)]
        gc.collect()
        return biases

    first, second = run_ranks(scenario, 2, timeout=90)
    assert first == second
