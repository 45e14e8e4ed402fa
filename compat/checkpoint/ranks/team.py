"""The ranks that take part in one call. What fails on one of them raises on all."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


class Team:
    """This process alone, which needs no torch. `GroupTeam` is a team of several."""

    size = 1
    index = 0
    global_ranks: Sequence[int] = (0,)

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def patient(self) -> "Team":
        """The same ranks, for work that may outlast a collective's timeout. Such work must not use their groups."""
        return self

    def gather(self, work: Callable[[], T]) -> list[T]:
        """What `work` returns on each rank."""
        return [work()]

    def run(self, work: Callable[[], T]) -> T:
        """What `work` returns on this rank, once it has succeeded on all."""
        results: list[T] = []
        self.gather(lambda: results.append(work()))
        return results[0]

    def on_first(self, work: Callable[[], T]) -> T:
        """What `work` returns on the first rank, which alone runs it."""
        results: list[Any] = self.gather(lambda: work() if self.is_first else None)
        return results[0]


def share(items: Sequence[T], size_of: Callable[[T], int], index: int, count: int) -> list[T]:
    """The `index`-th of `count` consecutive parts of about equal size."""
    sizes = [size_of(item) + 1 for item in items]
    total, start, our_items = sum(sizes), 0, []
    for item, size in zip(items, sizes, strict=True):
        if (start + size // 2) * count // total == index:
            our_items.append(item)
        start += size
    return our_items
