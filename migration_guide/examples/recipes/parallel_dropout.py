"""The tracker of random states becomes a `torch.Generator` with a seed for each model-parallel rank."""

import contextlib

import torch
import torch.distributed as dist
from fairscale.nn.model_parallel import initialize_model_parallel, random
from torch.utils.checkpoint import checkpoint
from toy import batch


@contextlib.contextmanager
def drawing_from(generator):
    """Make torch's functions draw from a generator. On a GPU, use the functions of `torch.cuda` for the state."""
    outside = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(outside)


def before():
    initialize_model_parallel(2)
    random.model_parallel_cuda_manual_seed(1)
    tracker: random.CudaRNGStatesTracker = random.get_cuda_rng_tracker()

    def region(inputs):
        with tracker.fork():
            return torch.nn.functional.dropout(inputs).square()

    inputs = batch(0, rank=0).requires_grad_()
    for _ in range(2):
        random.checkpoint(region, inputs).sum().backward()
    return inputs.grad


def after():
    generator = torch.Generator().manual_seed(1 + 2718 + dist.get_rank())  # fairscale's sum, for the same masks

    def region(inputs):
        return torch.nn.functional.dropout(inputs).square()

    inputs = batch(0, rank=0).requires_grad_()
    for _ in range(2):
        with drawing_from(generator):  # outside the checkpoint, which then rewinds this state
            output = checkpoint(region, inputs, use_reentrant=False)
        output.sum().backward()
    return inputs.grad
