"""Join the ranks' shards of an FSDP unit: its weights or its optimizer state, from files or from memory."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from compat.checkpoint import copies
from compat.checkpoint.layouts.fsdp import Unit, shard_padding, shard_size
from compat.checkpoint.tensors.lazy import Chain, LazyTensor, Span


class Held(enum.Enum):
    SHARDED = enum.auto()
    COPIED = enum.auto()  # whole on every rank: frozen and left gathered, unwrapped, or on a group of one rank
    EXPERT = enum.auto()  # whole on every rank, different on each, and kept so


@dataclass(frozen=True)
class Placed:
    """A unit, and how the ranks hold it."""

    unit: Unit
    held: Held
    path: str = ""  # of its wrapper

    def sizes(self, ranks: int) -> tuple[int, ...]:
        """The lengths that its optimizer state can have. Copied weights can still have sharded state."""
        sharded = shard_size(self.unit.numel, ranks)
        return (sharded,) if self.held is Held.SHARDED else (sharded, self.unit.numel)

    def names(self, numbers: list[int]) -> list[str]:
        own = [member.name for member in self.unit.members]
        if self.held is Held.EXPERT:
            return [copies.expert_name(name, self.path, number) for number in numbers for name in own]
        return own

    def unflatten(self, tensors: list[LazyTensor], numbers: list[int]) -> dict[str, LazyTensor]:
        """The members' values, from one tensor per rank: weights or elementwise optimizer state."""
        if self.held is Held.EXPERT:
            wholes = tensors
        elif self.held is Held.COPIED and tensors[0].numel == self.unit.numel:
            wholes = tensors[:1]
        else:
            wholes = [Chain(tensors)]
        spans = [Span(whole, member.shape, start) for whole in wholes for member, start, _ in self.unit.spans()]
        return dict(zip(self.names(numbers), spans, strict=True))


def misplaced_rank(unit: Unit, paddings: Sequence[int | None]) -> int | None:
    """The first rank whose metadata does not have that rank's padding, which shows files in the wrong order."""
    count = len(paddings)
    return next((rank for rank, own in enumerate(paddings) if own != shard_padding(unit.numel, count, rank)), None)
