"""Pair optimizer ids with parameters where only sizes and order are known. A pairing counts if it is the only one."""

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
    slots = [slot for group in groups for slot in group]
    windows = [window for group in groups for window in _windows(group, items, fits)]
    if len(windows) < len(slots) or not len(required) <= len(slots) <= len(items):
        return None
    starts_group = [position == 0 for group in groups for position in range(len(group))]
    required = set(required)
    chosen: list[int] = []
    used: set[int] = set()

    def choices() -> Iterator[int]:
        slot = len(chosen)
        after = -1 if starts_group[slot] else chosen[-1]
        for position in range(
            after + 1 if len(groups) == 1 else max(after + 1, windows[slot][0]), windows[slot][1] + 1
        ):
            if position not in used and fits(slots[slot], items[position]):
                yield position
            if len(groups) == 1 and position in required:
                return

    found: list[list[int]] = [] if slots else [[]]
    pending = [choices()] if slots else []
    for _ in range(SEARCH_STEPS + 2 * len(slots)):
        if len(found) > 1:
            break
        if not pending:
            return [items[position] for position in found[0]] if found else None
        if len(chosen) == len(pending):
            used.remove(chosen.pop())
        position = next(pending[-1], None)
        if position is None:
            pending.pop()
            continue
        chosen.append(position)
        used.add(position)
        if len(chosen) < len(slots):
            pending.append(choices())
        elif required <= used:
            found.append(chosen[:])
    raise Undecided


def _windows(group: Sequence[Any], items: Sequence[Any], fits: Callable[[Any, Any], bool]) -> list[tuple[int, int]]:
    """The first and the last item that each slot can have, or nothing if the group does not fit at all."""

    def greedy(slots: Sequence[Any], positions: range) -> list[int]:
        remaining = iter(positions)
        return [p for slot in slots if (p := next((p for p in remaining if fits(slot, items[p])), -1)) >= 0]

    earliest, latest = greedy(group, range(len(items))), greedy(group[::-1], range(len(items))[::-1])
    return list(zip(earliest, reversed(latest), strict=True)) if len(earliest) == len(group) else []
