"""Join the pieces that the ranks of fairscale's run hold of one tensor."""

import math
from typing import Any

import torch

from compat.testing._snapshots.layouts import RecordedLayout

PiecesByRank = dict[int, Any]  # by rank, of those that hold any


class LayoutUnknown(Exception):
    """An early recording does not say something that joining needs. The message completes "it does not say"."""


def joined(pieces: PiecesByRank, name: str, layouts: list[RecordedLayout], rank: int) -> Any:
    """The whole of a parameter, or of a value of its optimizer state, that `rank` trains with.

    Where `rank` holds no piece, the first fitting one in `pieces` stands in.
    """
    split = layouts[rank]["split"].get(name)
    if split is None:
        return _unsharded(pieces, name, layouts, rank)
    parts = [_unsharded(pieces, name, layouts, other) for other in split["ranks"]]
    dim = split["dim"]
    if not all(_is_array(part) and part.dim() > dim for part in parts):
        return parts[0]
    blocks_by_rank = [part.chunk(split["blocks"], dim) for part in parts]
    shares: list[torch.Tensor] = []
    for block in zip(*blocks_by_rank, strict=True):
        shares += block
    return torch.cat(shares, dim)


def _unsharded(pieces: PiecesByRank, name: str, layouts: list[RecordedLayout], rank: int) -> Any:
    """The tensor that `rank` would hold without FSDP and OSS, or None if no rank holds it."""
    if sharding := layouts[rank]["sharded"].get(name):
        shards = [pieces[other] for other in sharding["ranks"] if other in pieces]
        return _concatenated(shards, sharding["shape"]) if shards else None
    if rank in pieces:
        return pieces[rank]
    part = _part_number(name, layouts, rank)  # OSS keeps the state on one of the ranks that have this part
    return next((piece for other, piece in pieces.items() if _part_number(name, layouts, other) == part), None)


def _part_number(name: str, layouts: list[RecordedLayout], rank: int) -> int:
    """Which of a model-parallel tensor's parts a rank has."""
    split = layouts[rank]["split"].get(name)
    return 0 if split is None else split["ranks"].index(rank)


def _concatenated(shards: list[Any], shape: list[int]) -> Any:
    """The tensor that the shards make up, or else the first of them, as for a step count."""
    if not _is_array(shards[0]) or sum(shard.numel() for shard in shards) < math.prod(shape):
        return shards[0]
    return torch.cat([shard.flatten() for shard in shards])[: math.prod(shape)].view(shape)


def joined_by_shape(pieces: PiecesByRank, name: str, shape: list[int], rank: int, world_size: int) -> Any:
    """The whole of a tensor in an early recording, which has no layouts. `shape` is the native model's.

    Only copies and FSDP's shards over all ranks can be told from their sizes.
    """
    piece, values = pieces.get(rank, next(iter(pieces.values()))), list(pieces.values())
    if not _is_array(piece):
        return piece
    if all(value.dim() == 1 for value in values) and _are_shards(values, math.prod(shape), world_size):
        return _concatenated(values, shape)
    are_copies = all(torch.equal(value, piece) for value in values) and not _may_be_part(piece, shape, world_size)
    if are_copies or all(list(value.shape) == shape for value in values):
        return piece
    raise LayoutUnknown(f"how the ranks' pieces of {name} make up a tensor like the native one, of shape {shape}")


def _may_be_part(piece: torch.Tensor, shape: list[int], world_size: int) -> bool:
    """Whether a group of ranks could have split a tensor of this shape into such pieces."""
    return any(piece.numel() * count == math.prod(shape) for count in range(2, world_size + 1))


def _are_shards(pieces: list[torch.Tensor], numel: int, world_size: int) -> bool:
    """Whether flat pieces add up to `numel` elements, exactly or with FSDP's padding of zeros."""
    lengths = [piece.numel() for piece in pieces]
    is_padded = lengths == [math.ceil(numel / world_size)] * world_size and not torch.cat(pieces)[numel:].any()
    return sum(lengths) == numel or is_padded


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0
