"""AdaScale with accumulated gradients."""

import torch

from compat.optim import AdaScale

model = torch.nn.Linear(8, 1)
optimizer = AdaScale(torch.optim.SGD(model.parameters(), lr=0.1), num_gradients_to_accumulate=4)
progress = 0.0  # in steps of the small batch, for your schedule
while progress < 10:
    optimizer.zero_grad()
    for _ in range(4):
        (model(torch.randn(2, 8)).square().mean() / 4).backward()
    progress += optimizer.gain()
    optimizer.step()
