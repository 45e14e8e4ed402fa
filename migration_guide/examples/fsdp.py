"""FullyShardedDataParallel. Each run resumes where the last one stopped, on any number of ranks.

torchrun --nproc-per-node 2 fsdp.py
"""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from compat.nn import FullyShardedDataParallel as FSDP

if not dist.is_initialized():
    dist.init_process_group("gloo")

torch.manual_seed(0)
model = FSDP(nn.Sequential(FSDP(nn.Linear(8, 8)), nn.Tanh(), nn.Linear(8, 1)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)  # after wrapping

if Path("last.pt").exists():
    saved = torch.load("last.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(model.get_shard_from_optim_state_dict(saved["optimizer"]))

for _ in range(10):
    optimizer.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    model.clip_grad_norm_(1.0)
    optimizer.step()

saved = {"model": model.state_dict(), "optimizer": model.gather_full_optim_state_dict(optimizer)}  # on every rank
if dist.get_rank() == 0:
    torch.save(saved, "last.pt")
