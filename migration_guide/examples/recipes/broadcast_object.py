"""`broadcast_object`, which fairscale's early releases had, becomes `broadcast_object_list`."""

import torch.distributed as dist
from fairscale.optim.utils import broadcast_object
from toy import batch


def before():
    return broadcast_object({"batch": batch(0)}, src_rank=1)


def after():
    box = [{"batch": batch(0)}]
    dist.broadcast_object_list(box, src=1)
    return box[0]
