"""A Pipe of two partitions, balanced by size."""

import torch

from compat.nn import Pipe
from compat.nn.pipe.balance import balance_by_size

layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
batch = torch.randn(16, 8)
model = Pipe(layers, balance_by_size(2, layers, batch), devices=["cpu", "cpu"], chunks=4)  # or devices=[0, 1]
model(batch.to(model.devices[0])).sum().backward()
