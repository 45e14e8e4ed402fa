"""Ranks that call a model different numbers of times, and writes that only some of them can see."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.distributed as dist

from compat.nn import FullyShardedDataParallel as FSDP
from compat.testing import run_ranks
from tests.nn.data_parallel.fsdp.harness import WORLD, assert_same_weights, network, with_inner_wrapper
from tests.nn.traffic import count_gathers, recorded_collectives
from tests.optim.harness import Scenarios

scenario = Scenarios()


def with_empty_root(model):
    for index in (0, 2):
        model[index] = FSDP(model[index], reshard_after_forward=False)
    return FSDP(model)


# The wrappings in which every wrapper stays gathered.
STAYING = [
    FSDP,
    functools.partial(FSDP, flatten_parameters=False),
    functools.partial(with_inner_wrapper, reshard_after_forward=False),
    with_empty_root,
]


def batch(seed):
    return torch.randn(2, 4, generator=torch.Generator().manual_seed(seed))


def no_sync(model):
    return model.no_sync() if isinstance(model, FSDP) else contextlib.nullcontext()


def like_one_process(backward):
    """A scenario of two steps. `backward(model, rank)` runs on each rank, and for all ranks on a plain model."""

    def run(rank):
        for wrap in STAYING:
            model, plain = wrap(network()), network()
            for _ in range(2):
                backward(model, rank)
                for other in range(WORLD):
                    backward(plain, other)
                for trained, rate in ((model, 0.1), (plain, 0.1 / WORLD)):
                    torch.optim.SGD(trained.parameters(), lr=rate).step()
                    trained.zero_grad()
            assert_same_weights(model, plain)

    run.__name__ = backward.__name__
    return scenario(run)


@like_one_process
def rollouts_of_different_lengths(model, rank):
    state = batch(rank)
    for _ in range(1 + rank):
        state = model(state)
    state.square().mean().backward()


@like_one_process
def no_micro_batch_on_one_rank_and_several_on_others(model, rank):
    for index in range(rank):
        with no_sync(model):
            model(model(batch(index))).square().mean().backward()
    model(model(batch(10 + rank))).square().mean().backward()


@like_one_process
def samples_without_gradients_in_training_mode(model, rank):
    state = batch(rank)
    with torch.no_grad():
        for _ in range(rank):
            state = model(state)
    model(state).square().mean().backward()


@like_one_process
def an_input_that_needs_a_gradient_on_one_rank(model, rank):
    model(batch(rank).requires_grad_(rank == 1)).square().mean().backward()


@like_one_process
def a_copy_that_one_rank_makes(model, rank):
    first = model(batch(rank))
    if rank == 1:
        copy.deepcopy(model)
    model(first).square().mean().backward()


@scenario
def a_frozen_wrapper_carries_different_numbers_of_backward_passes(rank):
    model, plain = FSDP(network().requires_grad_(False)), network()
    for index in range(1 + rank):
        ours, theirs = batch(index).requires_grad_(), batch(index).requires_grad_()
        (model(ours).sum() + plain(theirs).sum()).backward()
        torch.testing.assert_close(ours.grad, theirs.grad)


@scenario
def several_calls_gather_once(rank):
    for wrap, wrappers in zip(STAYING, (1, 1, 2, 2), strict=True):
        model = wrap(network())
        with recorded_collectives() as collectives:
            model(model(model(batch(rank)))).sum().backward()
        assert count_gathers(collectives) == wrappers and not model.has_full_params


@scenario
def a_write_on_all_ranks_is_seen_after_different_numbers_of_calls(rank):
    for wrap in STAYING:
        model, plain = wrap(network()), network()
        for _ in range(1 + rank):
            model(batch(0))
        for parameter in (*model.parameters(), *plain.parameters()):
            parameter.data.mul_(0.5)
        torch.testing.assert_close(model(batch(1)), plain(batch(1)))


@scenario
def a_fused_step_that_changes_one_ranks_shard_is_seen(rank):
    model, plain = FSDP(torch.nn.PReLU()), torch.nn.PReLU()  # its one element lies on the first rank
    for trained in (model, plain):
        trained(batch(0)).sum().backward()
        with torch.no_grad():
            trained(batch(1))
        torch.optim.Adam(trained.parameters(), lr=0.1, fused=True).step()
    torch.testing.assert_close(model(batch(2)), plain(batch(2)))


def write_on_the_first_rank(model):
    if dist.get_rank() == 0:
        next(model.parameters()).data[0] += 1


@scenario
def a_write_on_one_rank_raises_on_all_and_training_can_go_on(rank):
    endings = [lambda model: model(batch(1)).sum().backward(), lambda model: (model(batch(1)), model.state_dict())]
    for wrap in STAYING:
        for ending in endings:
            model, plain = wrap(network()), network()
            with torch.no_grad():
                model(batch(0))
            write_on_the_first_rank(model)
            with pytest.raises(RuntimeError, match="only some ranks' shards were changed"):
                ending(model)
            plain.load_state_dict(model.state_dict())
            torch.testing.assert_close(model(batch(2)), plain(batch(2)))


@scenario
def a_write_on_one_rank_is_seen_wherever_the_ranks_meet(rank):
    cases = [
        (FSDP, lambda model: model(batch(0)).sum().backward()),
        (FSDP, lambda model: (model(batch(0)), model.state_dict())),
        (with_inner_wrapper, lambda model: model(batch(0))),
        (STAYING[2], lambda model: model.requires_grad_(False)(batch(0).requires_grad_()).sum().backward()),
    ]
    for wrap, use in cases:
        model, plain = wrap(network()), network()
        use(model)
        write_on_the_first_rank(model)
        output = model(batch(1))
        plain.load_state_dict(model.state_dict())
        torch.testing.assert_close(output, plain(batch(1)))


@pytest.mark.slow
@pytest.mark.parametrize("name", scenario.functions)
def test_uneven_ranks(name):
    scenario.check(name)


def test_a_write_on_one_rank_is_never_missed():
    run_ranks(a_write_on_one_rank_raises_on_all_and_training_can_go_on, 2, timeout=60)
