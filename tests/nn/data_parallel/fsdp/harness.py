"""One model and one training loop, for compat, for real fairscale and for plain torch."""

import contextlib
import copy
import importlib
import warnings

import torch
import torch.distributed as dist
from torch import nn

from compat.nn import FullyShardedDataParallel
from compat.testing import fairscale_on_cpu, run_ranks

WORLD = 3  # divides none of the model's sizes
CLOSE = {"rtol": 0, "atol": 2e-6}


def on_ranks(function, world_size=WORLD):
    return run_ranks(function, world_size, timeout=90)


def library(name):
    """The `nn` package of compat or fairscale. Call it inside a rank: fairscale needs torch patched."""
    if name == "fairscale":
        warnings.simplefilter("ignore")
        fairscale_on_cpu.install()
    return importlib.import_module(f"{name}.nn")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(7, 10), nn.LayerNorm(10), nn.Linear(10, 7)
        self.register_buffer("shift", torch.randn(7))

    def forward(self, x):
        return x + self.down(torch.tanh(self.norm(self.up(x)))) + self.shift


class Model(nn.Module):
    """Has a tie, a 0-dim parameter, buffers, and parameters on both sides of its blocks."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.scale = nn.Parameter(torch.tensor(0.7))
        self.embed = nn.Embedding(11, 7)
        self.blocks = nn.Sequential(Block(), Block(), Block())
        self.head = nn.Linear(7, 11)
        self.head.weight = self.embed.weight
        self.register_buffer("count", torch.tensor(5))

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)) * self.scale)


def wrapped(fsdp, model=None, *, inner=None, **options):
    """Each block in a wrapper, and one around the model. `inner` holds the options in which the blocks differ."""
    model = Model() if model is None else model
    for index, block in enumerate(model.blocks):
        model.blocks[index] = fsdp(block, **{**options, **(inner or {})})
    return fsdp(model, **options)


def network():
    """A smaller model, which can take its own output."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4))


def with_inner_wrapper(model, **options):
    """A wrapper around the first layer, and one around the model."""
    model[0] = FullyShardedDataParallel(model[0], **options)
    return FullyShardedDataParallel(model, **options)


def adam(parameters):
    # The large eps makes Adam notice gradients of the wrong scale.
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-3, weight_decay=0.1)


def loss(model, step, rank, device="cpu"):
    tokens = torch.randint(11, (2, 5), generator=torch.Generator().manual_seed(100 * step + rank))
    tokens = tokens.to(device)
    return nn.functional.cross_entropy(model(tokens).float().flatten(0, 1), tokens.flip(1).flatten())


def mean_loss(model, step, ranks=range(WORLD)):
    """What the ranks compute together, in one process."""
    return sum(loss(model, step, rank) for rank in ranks) / len(ranks)


def train(model, optimizer, steps, compute=None):
    for step in steps:
        optimizer.zero_grad()
        (compute(model, step) if compute else loss(model, step, dist.get_rank())).backward()
        optimizer.step()


def trained_plainly(steps, model=None, ranks=range(WORLD)):
    model = Model() if model is None else model
    train(model, adam(model.parameters()), steps, lambda model, step: mean_loss(model, step, ranks))
    return model


def assert_same_weights(model, plain):
    torch.testing.assert_close(dict(model.state_dict()), dict(plain.state_dict()), check_device=False, **CLOSE)


def assert_same(actual, expected, where="result"):
    """Equal in types, order of keys, dtypes and shapes, and close in values."""
    assert type(actual) is type(expected), f"{where}: {type(actual)} is not {type(expected)}"
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, msg=lambda text: f"{where}: {text}", **CLOSE)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
        if hasattr(expected, "_metadata"):
            assert list(actual._metadata.items()) == list(expected._metadata.items()), where
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for index, (one, other) in enumerate(zip(actual, expected, strict=True)):
            assert_same(one, other, f"{where}[{index}]")
    else:
        assert actual == expected, where


def snapshot(state):
    """A copy that later steps leave alone."""
    return copy.deepcopy(state)


def from_first_rank(value):
    box = [value]
    dist.broadcast_object_list(box, 0)
    return box[0]


@contextlib.contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield
