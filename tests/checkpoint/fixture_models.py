"""The models behind the fixtures, for `--model` and for tests that train on."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.b(torch.tanh(self.a(x)))


class Net(nn.Module):
    """Nearly every shape is the same, so that a mix-up of parameters cannot hide behind an error."""

    def __init__(self):
        super().__init__()
        self.inp = nn.Linear(4, 4)
        self.blk = Block()
        self.mid = nn.Linear(4, 4)
        self.out = nn.Linear(4, 4)
        self.last = nn.Linear(4, 1)
        self.register_buffer("shift", torch.arange(4.0) / 7)

    def forward(self, x):
        x = x + self.shift
        for layer in (self.inp, self.blk, self.mid, self.out):
            x = torch.tanh(layer(x))
        return self.last(x)


def tied_net():
    net = Net()
    net.out.weight = net.inp.weight
    return net


def net_with_groups():
    net = Net()
    named = dict(net.named_parameters())
    groups = [
        {"params": [p for n, p in named.items() if n.endswith("weight")]},
        {"params": [p for n, p in named.items() if n.endswith("bias") and n != "last.bias"], "lr": 0.02},
        {"params": [net.last.bias], "lr": 0.03},
    ]
    return net, torch.optim.Adam(groups, lr=0.01)


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate = nn.Parameter(torch.tensor(0.5))
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width + 1)
        self.down = nn.Linear(2 * width + 1, width)

    def forward(self, x):
        return x + self.gate * self.down(nn.functional.gelu(self.up(self.norm(x))))


class Language(nn.Module):
    """Tied embeddings, scalar parameters, odd sizes, and root parameters on both sides of the layers."""

    def __init__(self, wrap=lambda module: module):
        super().__init__()
        self.embed = nn.Embedding(23, 6)
        self.layers = nn.ModuleList(wrap(Layer(6)) for _ in range(3))
        self.norm = nn.LayerNorm(6)
        self.head = nn.Linear(6, 23, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("position", torch.linspace(0, 1, 6))
        self.register_buffer("mask", torch.ones(6), persistent=False)

    def forward(self, tokens):
        x = (self.embed(tokens[:-1]) + self.position) * self.mask
        for layer in self.layers:
            x = layer(x)
        return nn.functional.cross_entropy(self.head(self.norm(x)), tokens[1:])


def language_batch(step, rank):
    return torch.randint(23, (9,), generator=torch.Generator().manual_seed(100 * step + rank))
