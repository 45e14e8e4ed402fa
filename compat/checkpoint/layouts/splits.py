"""How tensor parallelism divides a tensor among the parts of a model."""

from typing import Final, Literal, NamedTuple


class Split(NamedTuple):
    """Along `dim`, the whole tensor is `blocks` equal blocks, and each part holds its share of every block.

    A fused K, V, Q projection has three blocks. fairscale's layers call that number `stride`.
    """

    dim: int
    blocks: int = 1

    def ranges(self, whole_length: int, part: int, parts: int) -> list[range]:
        """The indices along `dim` that one of the parts holds, in the order in which it holds them."""
        length, remainder = divmod(whole_length, parts * self.blocks)
        if remainder:
            raise ValueError(f"{whole_length} does not divide into {self.blocks} block(s) for {parts} rank(s)")
        starts = [(block * parts + part) * length for block in range(self.blocks)]
        return [range(start, start + length) for start in starts]


REPLICATED: Final = "replicated"  # every part has all of the tensor
Rule = Split | Literal["replicated"]
