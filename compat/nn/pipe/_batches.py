"""What flows through a Pipe: a tensor, or a tuple of tensors."""

from typing import Any

import torch

Batch = torch.Tensor | tuple[torch.Tensor, ...]


def as_batch(value: Any, origin: str) -> Batch:
    """The tensor itself, or a plain tuple. `origin` names the value in the TypeError for anything else."""
    members = value if isinstance(value, tuple | list) else [value]
    for member in members:
        if not isinstance(member, torch.Tensor):
            raise TypeError(f"{origin} must be a tensor or a tuple of tensors, and has a {type(member).__name__}.")
    return value if isinstance(value, torch.Tensor) else tuple(value)


def tensors_of(batch: Batch) -> tuple[torch.Tensor, ...]:
    """The batch as a tuple, even if it is one tensor."""
    return (batch,) if isinstance(batch, torch.Tensor) else batch


def moved(batch: Batch, device: torch.device) -> Batch:
    """The batch on that device."""
    if isinstance(batch, torch.Tensor):
        return batch.to(device)
    return tuple(tensor.to(device) for tensor in batch)


def split(batch: Batch, chunks: int) -> list[Batch]:
    """At most `chunks` micro-batches, cut along the first dimension."""
    if isinstance(batch, torch.Tensor):
        return list(batch.chunk(chunks))
    pieces = [tensor.chunk(chunks) for tensor in batch]
    if len(set(map(len, pieces))) != 1:
        raise ValueError(
            f"Tensors of {[len(tensor) for tensor in batch]} rows do not split into as many micro-batches each. "
            "Give all of them the batch as their first dimension, or pass chunks=1."
        )
    return list(zip(*pieces, strict=True))


def join(batches: list[Batch]) -> Batch:
    """The micro-batches as one batch again."""
    joined = tuple(torch.cat(pieces) for pieces in zip(*map(tensors_of, batches), strict=True))
    return joined[0] if isinstance(batches[0], torch.Tensor) else joined
