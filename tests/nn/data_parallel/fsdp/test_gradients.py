"""What becomes of gradients that a script freezes, edits or drops between passes, against one plain process."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist

from compat.nn import FullyShardedDataParallel as FSDP
from compat.nn import checkpoint_wrapper
from compat.testing import run_ranks
from tests.nn.data_parallel.fsdp.harness import WORLD, assert_same_weights, network, with_inner_wrapper
from tests.optim.harness import Scenarios

scenario = Scenarios()


def with_recomputed_layer(model):
    checkpoint_wrapper(model[0])
    return with_inner_wrapper(model)


def with_recomputed_wrapper(model):
    model[0] = checkpoint_wrapper(FSDP(model[0]))
    return FSDP(model)


def replicated(model):
    alone, _ = dist.new_subgroups(1)
    return with_inner_wrapper(model, process_group=(alone, dist.group.WORLD))


WRAPPINGS = [
    functools.partial(FSDP, flatten_parameters=False),
    functools.partial(with_inner_wrapper, reshard_after_forward=False),
    with_recomputed_layer,
    with_recomputed_wrapper,
    replicated,
]


def loss(model, seed):
    """This rank's loss, or on a plain model the mean over all ranks."""
    ranks = [dist.get_rank()] if isinstance(model, FSDP) else range(WORLD)
    total = 0
    for rank in ranks:
        inputs = torch.randn(2, 4, generator=torch.Generator().manual_seed(10 * seed + rank), requires_grad=True)
        total += model(inputs).square().mean() / len(ranks)
    return total


def accumulate(model, compute):
    with model.no_sync() if isinstance(model, FSDP) else contextlib.nullcontext():
        compute().backward()


def like_one_process(backward):
    """A scenario of two steps, each with the gradients that `backward(model)` leaves."""

    def run(rank):
        for wrap in WRAPPINGS:
            model, plain = wrap(network()), network()
            for trained in (model, plain) * 2:
                backward(trained.requires_grad_(True))
                torch.optim.SGD(trained.parameters(), lr=0.1, weight_decay=0.1).step()
                trained.zero_grad()
            assert_same_weights(model, plain)

    run.__name__ = backward.__name__
    return scenario(run)


@like_one_process
def frozen_for_the_second_of_two_calls(model):
    total = loss(model, 0) + loss(model.requires_grad_(False), 1)
    model.requires_grad_(True)
    total.backward()


@like_one_process
def frozen_for_the_first_of_two_calls(model):
    (loss(model.requires_grad_(False), 0) + loss(model.requires_grad_(True), 1)).backward()


@like_one_process
def frozen_between_forward_and_backward(model):
    total = loss(model, 0)
    model[0].requires_grad_(False)
    total.backward()


@like_one_process
def frozen_for_a_micro_batch(model):
    accumulate(model, lambda: loss(model.requires_grad_(False), 0))
    loss(model.requires_grad_(True), 1).backward()


@like_one_process
def frozen_for_the_last_micro_batch(model):
    accumulate(model, lambda: loss(model, 0))
    model[0].requires_grad_(False)
    loss(model, 1).backward()


@like_one_process
def scaled_between_micro_batches(model):
    accumulate(model, lambda: loss(model, 0))
    for parameter in model.parameters():
        parameter.grad.mul_(0.5)
        parameter.grad.data.mul_(0.5)
        parameter.grad.data = parameter.grad.data * 0.5
    loss(model, 1).backward()


@like_one_process
def dropped_between_forward_and_backward(model):
    for set_to_none in (True, False):
        loss(model, 0).backward()
        accumulate(model, lambda: loss(model, 1))
        late = loss(model, 2)
        model.zero_grad(set_to_none)
        late.backward()


@like_one_process
def dropped_for_one_layer(model):
    accumulate(model, lambda: loss(model, 0))
    model[0].zero_grad()
    loss(model, 1).backward()


@like_one_process
def reduced_before_and_after_a_micro_batch(model):
    loss(model, 0).backward()
    accumulate(model, lambda: loss(model, 1))
    loss(model, 2).backward()


@like_one_process
def with_a_penalty_on_the_shards(model):
    def penalty():
        return sum(parameter.square().sum() for parameter in model.parameters())

    for seed in range(2):
        accumulate(model, lambda seed=seed: loss(model, seed) + penalty())
    penalty().backward()
    (loss(model, 2) + penalty()).backward()


@like_one_process
def kept_over_a_cast_and_a_load(model):
    accumulate(model, lambda: loss(model, 0))
    model.double().float().load_state_dict(network().state_dict())
    loss(model, 1).backward()


@scenario
def a_step_and_a_clip_refuse_gradients_that_are_not_reduced(rank):
    model, other = FSDP(network()), FSDP(network())
    accumulate(model, lambda: loss(model, 0))
    loss(other, 0).backward()
    torch.optim.SGD(other.parameters()).step()
    for use in (torch.optim.Adam(model.parameters(), fused=True).step, lambda: model.clip_grad_norm_(1.0)):
        with pytest.raises(RuntimeError, match="not reduced yet"):
            use()
    assert_same_weights(model, network())


@pytest.mark.slow
@pytest.mark.parametrize("name", scenario.functions)
def test_gradients(name):
    scenario.check(name)


def test_zeroing_between_micro_batches_also_drops_what_was_reduced_before():
    def on_rank(rank):
        model, plain = FSDP(network()), network()
        for trained in (model, plain):
            loss(trained, 0).backward()
            accumulate(trained, functools.partial(loss, trained, 1))
            trained.zero_grad(set_to_none=False)
            loss(trained, 2).backward()
            torch.optim.SGD(trained.parameters(), lr=0.1).step()
        assert_same_weights(model, plain)

    run_ranks(on_rank, WORLD)
