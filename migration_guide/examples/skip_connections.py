"""A skip connection past the middle partition of a Pipe. It also works in a plain Sequential."""

import torch

from compat.nn import Pipe
from compat.nn.pipe.skip import pop, skippable, stash


@skippable(stash=["level"])
class Down(torch.nn.Linear):
    def forward(self, inputs):
        yield stash("level", inputs)
        return super().forward(inputs)


@skippable(pop=["level"])
class Up(torch.nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) + (yield pop("level"))


layers = torch.nn.Sequential(Down(8, 4), torch.nn.Linear(4, 4), Up(4, 8))
model = Pipe(layers, [1, 1, 1], devices=["cpu"] * 3, chunks=2)
model(torch.randn(4, 8)).sum().backward()
