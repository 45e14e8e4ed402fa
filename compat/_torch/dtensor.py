"""The layout of a DTensor."""

from typing import Any

import torch


def dtensor_around(local: torch.Tensor, like: Any) -> Any:
    """A DTensor with the layout of `like`. `DTensor.from_local` would move `local` to the mesh's device."""
    return type(like)(local, like._spec, requires_grad=False)


def dtensor_layout(tensor: Any) -> Any:
    """The `mesh`, `placements` and `shape` of a DTensor, also of one that DDP has made plain. Otherwise None."""
    from torch.distributed.tensor import DTensor

    return tensor._spec if isinstance(tensor, DTensor) else getattr(tensor, "_st_info", None)


def sharded_dim(placement: Any) -> tuple[int, int] | None:
    """The dimension that a placement cuts, and the number of blocks of which each rank gets a part."""
    if type(placement).__name__ == "_StridedShard":  # a subclass of Shard in some versions
        return placement.dim, int(placement.split_factor)
    return (placement.dim, 1) if placement.is_shard() else None
