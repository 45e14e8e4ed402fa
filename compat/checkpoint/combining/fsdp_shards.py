"""Join the ranks' shards of an FSDP unit: its weights or its optimizer state, from files or from memory."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from compat.checkpoint.layouts.fsdp import Unit, shard_padding, shard_size
from compat.checkpoint.tensors.lazy import Chain, LazyTensor, Span


class Held(enum.Enum):
    """How the ranks hold a unit."""

    SHARDED = enum.auto()
    COPIED = enum.auto()  # whole on every rank: frozen and left gathered, unwrapped, or on a group of one rank
    EXPERT = enum.auto()  # whole on every rank, different on each, and kept so


@dataclass(frozen=True)
class Placed:
    """A unit, and how the ranks hold it."""

    unit: Unit
    held: Held
    path: str = ""  # of its wrapper
    expert_names: tuple[tuple[str, ...], ...] = ()  # of an expert's members, for each rank that has one of its own

    @classmethod
    def expert(cls, unit: Unit, path: str, names_of: Callable[[str], Sequence[str]]) -> "Placed":
        """An expert's unit. `names_of` gives a member's name for each rank."""
        by_rank = zip(*(names_of(member.name) for member in unit.members), strict=True)
        return cls(unit, Held.EXPERT, path, tuple(by_rank))

    def sizes(self, ranks: int) -> tuple[int, ...]:
        """The lengths that its optimizer state can have. Copied weights can still have sharded state."""
        sharded = shard_size(self.unit.numel, ranks)
        return {Held.SHARDED: (sharded,), Held.COPIED: (sharded, self.unit.numel)}.get(self.held, (self.unit.numel,))

    @property
    def names(self) -> list[str]:
        if self.held is Held.EXPERT:
            return [name for of_rank in self.expert_names for name in of_rank]
        return [member.name for member in self.unit.members]

    def unflatten(self, tensors: Sequence[LazyTensor]) -> dict[str, LazyTensor]:
        """The members' values, from one tensor per rank: weights or elementwise optimizer state."""
        if self.held is Held.EXPERT:
            wholes = tensors[: len(self.expert_names)]
        elif self.held is Held.COPIED and tensors[0].numel == self.unit.numel:
            wholes = tensors[:1]
        else:
            wholes = [Chain(tensors)]
        spans = [Span(whole, member.shape, start) for whole in wholes for member, start, _ in self.unit.spans()]
        return dict(zip(self.names, spans, strict=True))


def misplaced_rank(unit: Unit, paddings: Sequence[int | None]) -> int | None:
    """The first rank whose metadata does not have that rank's padding, which shows files in the wrong order."""
    count = len(paddings)
    return next(
        (rank for rank, padding in enumerate(paddings) if padding != shard_padding(unit.numel, count, rank)), None
    )
