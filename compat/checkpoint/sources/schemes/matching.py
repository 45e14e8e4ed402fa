"""Pair optimizer ids with parameters where only sizes and order are known. A pairing counts if it is the only one."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

Slot = TypeVar("Slot")
Item = TypeVar("Item")

SEARCH_STEPS = 300_000


class Undecided(Exception):
    """More than one pairing fits, or there are too many to try."""


def only_pairing(
    groups: Sequence[Sequence[Slot]],
    items: Sequence[Item],
    fits: Callable[[Slot, Item], bool],
    required: Collection[int] = (),
) -> list[Item] | None:
    """Give each slot an item of its own, so that every group keeps the items' order. None if that cannot be done.

    `required` are the positions of the items that must be used.
    """
    search = _PairingSearch(groups, items, fits, set(required))
    pairings = list(itertools.islice(search.pairings(), 2))
    if len(pairings) > 1:
        raise Undecided
    return [items[position] for position in pairings[0]] if pairings else None


class _PairingSearch:
    """A depth-first search that fills the slots from the first on. It keeps its own stack, since slots are many."""

    def __init__(
        self,
        groups: Sequence[Sequence[Any]],
        items: Sequence[Any],
        fits: Callable[[Any, Any], bool],
        required: set[int],
    ) -> None:
        self._items, self._fits, self._required, self._is_one_group = items, fits, required, len(groups) == 1
        self._slots = [slot for group in groups for slot in group]
        self._windows = [window for group in groups for window in _windows(group, items, fits)]
        self._starts_group = [position == 0 for group in groups for position in range(len(group))]
        self._chosen: list[int] = []
        self._used: set[int] = set()

    def pairings(self) -> Iterator[list[int]]:
        """The position of each slot's item, for every pairing that fits."""
        slots, chosen = self._slots, self._chosen
        if len(self._windows) < len(slots) or not len(self._required) <= len(slots) <= len(self._items):
            return
        if not slots:
            yield []
            return
        pending = [self._choices()]
        for _ in range(SEARCH_STEPS + 2 * len(slots)):
            if not pending:
                return
            if len(chosen) == len(pending):
                self._used.remove(chosen.pop())
            position = next(pending[-1], None)
            if position is None:
                pending.pop()
                continue
            chosen.append(position)
            self._used.add(position)
            if len(chosen) < len(slots):
                pending.append(self._choices())
            elif self._required <= self._used:
                yield chosen[:]
        raise Undecided

    def _choices(self) -> Iterator[int]:
        slot = len(self._chosen)
        earliest, latest = self._windows[slot]
        after = -1 if self._starts_group[slot] else self._chosen[-1]
        for position in range(after + 1 if self._is_one_group else max(after + 1, earliest), latest + 1):
            if position not in self._used and self._fits(self._slots[slot], self._items[position]):
                yield position
            if self._is_one_group and position in self._required:
                return  # no later slot could take it


def _windows(group: Sequence[Any], items: Sequence[Any], fits: Callable[[Any, Any], bool]) -> list[tuple[int, int]]:
    """The first and the last item that each slot can have, or nothing if the group does not fit at all."""

    def greedy(slots: Sequence[Any], positions: range) -> list[int]:
        """Give each slot the next item that fits it, for as long as items are left."""
        remaining, taken = iter(positions), []
        for slot in slots:
            for position in remaining:
                if fits(slot, items[position]):
                    taken.append(position)
                    break
        return taken

    earliest, latest = greedy(group, range(len(items))), greedy(group[::-1], range(len(items))[::-1])
    return list(zip(earliest, reversed(latest), strict=True)) if len(earliest) == len(group) else []
