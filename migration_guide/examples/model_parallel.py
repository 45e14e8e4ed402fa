"""A language model of tensor-parallel layers.

torchrun --nproc-per-node 2 model_parallel.py
"""

import torch
import torch.distributed as dist

from compat.nn.model_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
    initialize_model_parallel,
    vocab_parallel_cross_entropy,
)

if not dist.is_initialized():
    dist.init_process_group("gloo")
initialize_model_parallel(dist.get_world_size())

torch.manual_seed(0)  # the same on every rank: each draws the whole weight and keeps its part
model = torch.nn.Sequential(
    VocabParallelEmbedding(32, 8),
    ColumnParallelLinear(8, 16, gather_output=False),
    torch.nn.ReLU(),
    RowParallelLinear(16, 8, input_is_parallel=True),
    ColumnParallelLinear(8, 32, gather_output=False),
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
tokens = torch.arange(32)
for _ in range(20):
    loss = vocab_parallel_cross_entropy(model(tokens[:-1]), tokens[1:]).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.4f}")  # the same on 1, 2 or 4 ranks
