"""OSS with ShardedDataParallel. Each run resumes where the last one stopped.

torchrun --nproc-per-node 2 oss.py
"""

from pathlib import Path

import torch
import torch.distributed as dist

from compat.nn.data_parallel import ShardedDataParallel
from compat.optim import OSS

if not dist.is_initialized():
    dist.init_process_group("gloo")

model = torch.nn.Linear(8, 1)
optimizer = OSS(model.parameters(), optim=torch.optim.AdamW, lr=0.01)
model = ShardedDataParallel(model, optimizer)

if Path("last.pt").exists():
    saved = torch.load("last.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])

for _ in range(10):
    optimizer.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.clip_grad_norm(1.0)
    optimizer.step()

optimizer.consolidate_state_dict()  # on every rank
if dist.get_rank() == 0:
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")
