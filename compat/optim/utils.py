"""The helper that old fairseq imports beside OSS."""

from typing import Any

import torch
import torch.distributed as dist

from compat._collectives import message_device, sending_from
from compat._imports import mirror_fairscale
from compat.internal.containers import apply_to_tensors

mirror_fairscale(__name__)


def broadcast_object(obj: Any, src_rank: int, group: Any = None, dist_device: torch.device | str = "cpu") -> Any:
    """The object of global rank `src_rank`. The other ranks get its tensors on `dist_device`."""
    is_source = dist.get_rank() == src_rank
    box = [apply_to_tensors(torch.Tensor.cpu, obj) if is_source else None]
    device = message_device(group, torch.device(dist_device))
    with sending_from(device):
        dist.broadcast_object_list(box, src=src_rank, group=group, device=device)
    return obj if is_source else apply_to_tensors(lambda tensor: tensor.to(dist_device), box[0])
