"""A tensor that is spread over ranks, as one rank's file has it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from compat.checkpoint.errors import UnsupportedError
from compat.checkpoint.tensors.boxes import Shape
from compat.checkpoint.tensors.dtypes import DType
from compat.checkpoint.tensors.lazy import LazyTensor
from compat.checkpoint.tensors.storage import Storage

Tile = tuple[Shape, LazyTensor]  # values, and their offsets in the whole tensor


class Holder(NamedTuple):
    """What a piece records of the rank that saved it."""

    rank: int
    world_size: int
    group_size: int  # of the ranks that the tensor is spread over; nothing says what any others hold
    shard: Shape  # this rank's place in each of the cuts
    cuts: Shape  # into how many shards each of them divides the tensor


class Piece(LazyTensor):
    """It has the whole tensor's shape and only this rank's values, so it refuses to be read unless it is uncut."""

    __slots__ = ("holder", "tiles")

    def __init__(self, dtype: DType, shape: Iterable[int], tiles: Sequence[Tile], holder: Holder) -> None:
        super().__init__(dtype, shape)
        self.tiles, self.holder = tiles, holder

    def storages(self) -> Iterator[Storage]:
        return (storage for _, tile in self.tiles for storage in tile.storages())

    def fill(self, start: int, out: np.ndarray) -> None:
        if [tile.shape for _, tile in self.tiles] != [self.shape]:
            raise UnsupportedError(
                f"has only one rank's piece of a tensor of shape {list(self.shape)}, where a whole one is needed",
                advice="Use the files of one save. Only state dicts of models and optimizers are joined across ranks.",
            )
        self.tiles[0][1].fill(start, out)


def is_cut(value: object) -> bool:
    """Whether this is a piece of a tensor that other ranks have other pieces of."""
    return isinstance(value, Piece) and bool(value.holder.cuts)
