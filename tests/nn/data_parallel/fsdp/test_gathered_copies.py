"""The model computes with gathered copies of the shards. They are not gathered in vain, and never stale or lost."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from compat.nn import FullyShardedDataParallel as FSDP
from tests.nn.data_parallel.fsdp.harness import (
    Model,
    adam,
    assert_same_weights,
    loss,
    mean_loss,
    on_ranks,
    train,
    wrapped,
)
from tests.nn.traffic import count_gathers, recorded_collectives


def accumulate(model, compute, before_pass=lambda index: None, passes=3):
    """One step. It returns the collectives of each micro-batch."""
    optimizer, sent = torch.optim.SGD(model.parameters(), lr=0.1), []
    optimizer.zero_grad()
    for index in range(passes):
        before_pass(index)
        is_local = isinstance(model, FSDP) and index < passes - 1
        with model.no_sync() if is_local else contextlib.nullcontext(), recorded_collectives() as collectives:
            compute(model, index).backward()
        sent.append(collectives)
    optimizer.step()
    return sent


def own_loss(model, index):
    return loss(model, index, dist.get_rank())


def what_stays_gathered_is_gathered_once_in_a_step():
    for reshards, gathers in ((False, [4, 0, 0]), (True, [7, 6, 6])):
        for is_training in (True, False):
            model, plain = wrapped(FSDP, reshard_after_forward=reshards).train(is_training), Model()
            for _ in range(2):
                sent = accumulate(model, own_loss)
                accumulate(plain, mean_loss)
                assert list(map(count_gathers, sent)) == gathers
                assert reshards or sent[1] == []
                assert not model.has_full_params
            assert_same_weights(model, plain)


class Recomputing(Model):
    def __init__(self, is_reentrant):
        super().__init__()
        self._is_reentrant = is_reentrant

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in (*self.blocks, self.blocks[0]):
            hidden = checkpoint(block, hidden, use_reentrant=self._is_reentrant)
        return self.head(hidden * self.scale)


def wrappers_that_are_recomputed_accumulate():
    for is_reentrant in (False, True):
        model, plain = wrapped(FSDP, Recomputing(is_reentrant), reshard_after_forward=False), Recomputing(is_reentrant)
        for _ in range(2):
            accumulate(model, own_loss)
            accumulate(plain, mean_loss)
        assert_same_weights(model, plain)


def ranks_may_run_different_numbers_of_micro_batches():
    model, plain = wrapped(FSDP, reshard_after_forward=False), Model()
    accumulate(model, own_loss, passes=2 + dist.get_rank())
    ranks = range(dist.get_world_size())
    total = sum(loss(plain, index, rank) for rank in ranks for index in range(2 + rank))
    accumulate(plain, lambda *_: total / len(ranks), passes=1)
    assert_same_weights(model, plain)


def halve_in_place(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(0.5)


def halve_through_data(model):
    for parameter in model.parameters():
        parameter.data.mul_(0.5)


def load_another(model):
    model.load_state_dict(Model(seed=1).state_dict())


def zero_the_scale(model):
    """Only rank 0's shard holds it."""
    next(parameter for name, parameter in model.named_parameters() if name == "scale").data.zero_()


def zero_the_scale_summoned(model):
    with model.summon_full_params() if isinstance(model, FSDP) else contextlib.nullcontext():
        zero_the_scale(model)


def before(index, write, model):
    return lambda now: write(model) if now == index else None


def a_write_between_micro_batches_is_seen():
    on_all_ranks = (halve_in_place, halve_through_data, load_another, zero_the_scale_summoned)
    cases = [(write, index, False) for write in on_all_ranks for index in (1, 2)]
    for write, index, reshards in [*cases, (zero_the_scale, 2, True), (zero_the_scale, 1, True)]:
        model, plain = wrapped(FSDP, flatten_parameters=False, reshard_after_forward=reshards), Model()
        accumulate(model, own_loss, before(index, write, model))
        accumulate(plain, mean_loss, before(index, write, plain))
        assert_same_weights(model, plain)


def a_write_that_only_one_rank_can_see_raises_on_all():
    for index in (1, 2):
        model = wrapped(FSDP, flatten_parameters=False, reshard_after_forward=False)
        with pytest.raises(RuntimeError, match="only some ranks' shards were changed"):
            accumulate(model, own_loss, before(index, zero_the_scale, model))


def an_inner_wrapper_that_is_called_directly_sees_a_write():
    model, plain = wrapped(FSDP, reshard_after_forward=False), Model()
    with model.no_sync():
        own_loss(model, 0).backward()
        halve_through_data(model), halve_through_data(plain)
        torch.testing.assert_close(model.blocks[0](torch.ones(7)), plain.blocks[0](torch.ones(7)))


@pytest.mark.slow
def test_accumulation():
    def scenario(rank):
        what_stays_gathered_is_gathered_once_in_a_step()
        wrappers_that_are_recomputed_accumulate()
        ranks_may_run_different_numbers_of_micro_batches()
        a_write_between_micro_batches_is_seen()
        a_write_that_only_one_rank_can_see_raises_on_all()
        an_inner_wrapper_that_is_called_directly_sees_a_write()

    on_ranks(scenario)


class Clamping(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.gain, self.limit, self._how = nn.Parameter(torch.full((4,), 2.0)), 3.0, how

    def forward(self, inputs):
        if self._how == "in place":
            with torch.no_grad():
                self.gain.clamp_(max=self.limit)
        elif self._how == "through data":
            self.gain.data.clamp_(max=self.limit)
        else:
            self.gain.data = self.gain.data.clamp(max=self.limit)
        return inputs * self.gain


def test_a_forward_pass_that_writes_to_its_parameters_raises():
    def scenario(rank):
        raises = functools.partial(pytest.raises, RuntimeError, match="changed in place during the forward pass")
        for flatten in (True, False):
            for kind in (nn.Embedding, nn.EmbeddingBag):
                with raises():
                    FSDP(kind(5, 6, max_norm=0.1), flatten_parameters=flatten)(torch.tensor([[rank]]))
            for how in ("in place", "through data", "replacing data"):
                layer = Clamping(how)
                layer.limit = 1.0
                with raises(), torch.inference_mode():
                    FSDP(layer, flatten_parameters=flatten)(torch.ones(4))

        layer = Clamping("in place")
        model = FSDP(layer, flatten_parameters=False)
        for _ in range(3):  # a clamp that changes nothing loses nothing
            model(torch.ones(4)).sum().backward()
        layer.limit = 1.0
        with raises():
            model(torch.ones(4))

    on_ranks(scenario)


class WithNoElements(Model):
    def __init__(self):
        super().__init__()
        self.registers = nn.Parameter(torch.zeros(0, 11))
        self.blocks[1] = nn.PReLU()
        self.blocks[1].weight = nn.Parameter(torch.zeros(0))
        self.blocks[1].forward = lambda inputs: inputs + self.blocks[1].weight.sum()

    def forward(self, tokens):
        return super().forward(tokens) + self.registers.sum(0)


def test_parameters_without_elements_train():
    def scenario(rank):
        plain = WithNoElements()
        train(plain, adam(plain.parameters()), range(2), mean_loss)
        for flatten in (True, False):
            model = wrapped(FSDP, WithNoElements(), flatten_parameters=flatten)
            optimizer = adam(model.parameters())
            train(model, optimizer, range(2))
            assert model.clip_grad_norm_(1.0) > 0
            assert_same_weights(model, plain)
            model.load_state_dict(plain.state_dict())
            if flatten:
                model.gather_full_optim_state_dict(optimizer)

    on_ranks(scenario)
