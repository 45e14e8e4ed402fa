"""A layer of experts inside FSDP. Each expert has a wrapper on a group of one rank.

torchrun --nproc-per-node 2 experts.py
"""

import torch
import torch.distributed as dist

from compat.nn import FullyShardedDataParallel, MOELayer, Top2Gate

if not dist.is_initialized():
    dist.init_process_group("gloo")
alone, _ = dist.new_subgroups(1)

experts = [torch.nn.Linear(8, 8) for _ in range(4 // dist.get_world_size())]
experts = torch.nn.ModuleList(FullyShardedDataParallel(expert, process_group=alone) for expert in experts)
layer = MOELayer(Top2Gate(8, num_experts=4), experts)
model = FullyShardedDataParallel(layer)
(model(torch.randn(4, 3, 8)).square().mean() + 0.01 * layer.l_aux).backward()
