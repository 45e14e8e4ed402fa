"""How tensor parallelism divides a tensor among the parts of a model."""

import math
from typing import Final, Literal, NamedTuple


class Split(NamedTuple):
    """Along `dim`, the whole tensor is several blocks, and each part holds its share of every block.

    `blocks` is the number of equal ones, or their proportions. A fused K, V, Q projection has three, which fairscale's
    layers call `stride`. With fewer heads for K and V, it may have (8, 2, 2).
    """

    dim: int
    blocks: int | tuple[int, ...] = 1

    @property
    def proportions(self) -> tuple[int, ...]:
        """The sizes of the blocks, in the smallest whole numbers."""
        if isinstance(self.blocks, int):
            return (1,) * self.blocks
        return tuple(size // math.gcd(*self.blocks) for size in self.blocks)

    @property
    def units(self) -> int:
        """A part's length along `dim` is a multiple of this."""
        return self.blocks if isinstance(self.blocks, int) else sum(self.proportions)

    def ranges(self, whole_length: int, part: int, parts: int) -> list[range]:
        """The indices along `dim` that one of the parts holds, in the order in which it holds them."""
        unit, remainder = divmod(whole_length, parts * self.units)
        if remainder:
            raise ValueError(f"{whole_length} does not divide into {self.blocks} block(s) for {parts} rank(s)")
        ranges, block_start = [], 0
        for proportion in self.proportions:
            length = unit * proportion
            ranges.append(range(block_start + part * length, block_start + (part + 1) * length))
            block_start += parts * length
        return ranges


REPLICATED: Final = "replicated"  # every part has all of the tensor
Rule = Split | Literal["replicated"]
