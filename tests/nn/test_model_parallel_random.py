"""The random state tracker, on the accelerator if there is one."""

import pytest
import torch
import torch.nn.functional as F

import compat.nn.model_parallel as mp
from compat.nn.model_parallel import random
from compat.testing import run_ranks


def draws(seed, count):
    generator = torch.Generator().manual_seed(seed)
    return [torch.rand(4, generator=generator) for _ in range(count)]


def test_a_fork_has_a_stream_of_its_own():
    tracker = random.CudaRNGStatesTracker()
    torch.manual_seed(1)
    tracker.add("inner", 2)
    saved = tracker.get_states()
    for outer, inner in zip(draws(1, 3), draws(2, 3), strict=True):
        assert torch.equal(torch.rand(4), outer)
        with tracker.fork("inner"):
            assert torch.equal(torch.rand(4), inner)
    for _ in range(2):
        tracker.set_states(saved)
        with tracker.fork("inner"):
            assert torch.equal(torch.rand(4), draws(2, 1)[0])


def test_mistakes_are_explained():
    tracker = random.CudaRNGStatesTracker()
    tracker.add("first", 1)
    with pytest.raises(ValueError, match="seed 1 already exists"):
        tracker.add("second", 1)
    with pytest.raises(ValueError, match="'first' already exists"):
        tracker.add("first", 2)
    with pytest.raises(RuntimeError, match="model_parallel_cuda_manual_seed"), tracker.fork():
        pass


def _seeded_draw(rank):
    mp.initialize_model_parallel(2)
    host_state = torch.get_rng_state()
    mp.model_parallel_cuda_manual_seed(5)
    with mp.get_cuda_rng_tracker().fork():
        drawn = torch.rand(4)
    assert torch.equal(torch.get_rng_state(), host_state)
    return drawn


def test_each_model_parallel_rank_gets_fairscales_seed():
    for rank, drawn in enumerate(run_ranks(_seeded_draw, 4)):
        assert torch.equal(drawn, draws(5 + 2718 + rank % 2, 1)[0])


def test_checkpoint_repeats_the_dropout_of_a_fork():
    tracker = mp.get_cuda_rng_tracker()

    def block(inputs):
        with tracker.fork("dropout"):
            inputs = F.dropout(inputs)
        return F.dropout(inputs).square()

    def train(call):
        torch.manual_seed(0)
        tracker.reset()
        tracker.add("dropout", 3)
        inputs = torch.randn(200, requires_grad=True)
        call(call(inputs)).sum().backward()
        return inputs.grad, tracker.get_states()

    torch.testing.assert_close(train(lambda inputs: random.checkpoint(block, inputs)), train(block), rtol=0, atol=0)
    tracker.reset()
