"""The plain model of the runs and of the fixtures. It has a tie, buffers, and parameters with fewer rows than ranks."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))
        self.norm = nn.LayerNorm(5)
        self.up = nn.Linear(5, 7)
        self.down = nn.Linear(7, 5)
        self.register_buffer("shift", torch.rand(5))

    def forward(self, x):
        return x + self.shift.to(x.dtype) + self.gain * self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 5)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(5, 11)
        self.head.weight = self.embed.weight
        self.register_buffer("count", torch.tensor(3))

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = Net(), Net()
        self.register_buffer("center", torch.rand(1, 11))

    def forward(self, tokens):
        with torch.no_grad():
            target = self.teacher(tokens) - self.center
        return self.student(tokens) - target


def net(frozen=(), kind=Net):
    torch.manual_seed(0)
    model = kind()
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not name.startswith(tuple(frozen))
    return model


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def trainable_sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01, momentum=0.9)


def two_groups(model):
    named = list(model.named_parameters())
    weights, biases = ([p for name, p in named if name.endswith("bias") == wanted] for wanted in (False, True))
    return torch.optim.AdamW([{"params": weights}, {"params": biases, "weight_decay": 0.0}], lr=0.01)


def with_names(model):
    return torch.optim.AdamW(model.named_parameters(), lr=0.01)


def net_with_two_groups():
    model = net()
    return model, two_groups(model)
