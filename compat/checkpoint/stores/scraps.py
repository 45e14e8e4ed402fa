"""Short ranges of remote files that are kept in memory: headers, directories, step counts and padding."""

import bisect
from collections import defaultdict, deque
from pathlib import PurePath

_BUDGET = 24 * 2**20
_OVERHEAD = 200  # what Python needs to keep one


class Scraps:
    """A bounded cache of byte ranges, of which none lies within another.

    The oldest go first. The caller holds a lock.
    """

    def __init__(self) -> None:
        self._starts: dict[PurePath, list[int]] = defaultdict(list)
        self._data: dict[tuple[PurePath, int], bytes] = {}
        self._ages: deque[tuple[PurePath, int]] = deque()
        self._size = 0

    def before(self, path: PurePath, offset: int) -> tuple[int, bytes]:
        """The start and the bytes of the last scrap that starts at `offset` or before."""
        starts = self._starts[path]
        position = bisect.bisect_right(starts, offset)
        return (starts[position - 1], self._data[path, starts[position - 1]]) if position else (0, b"")

    def add(self, path: PurePath, start: int, data: bytes) -> None:
        earlier, held = self.before(path, start)
        if start + len(data) <= earlier + len(held):
            return
        starts = self._starts[path]
        for other in starts[bisect.bisect_left(starts, start) : bisect.bisect_left(starts, start + len(data))]:
            if other + len(self._data[path, other]) <= start + len(data):
                self._drop(path, other)
        bisect.insort(starts, start)
        self._data[path, start] = data
        self._ages.append((path, start))
        self._size += len(data) + _OVERHEAD
        while self._size > _BUDGET:
            self._drop(*self._ages.popleft())

    def _drop(self, path: PurePath, start: int) -> None:
        if (data := self._data.pop((path, start), None)) is not None:
            starts = self._starts[path]
            del starts[bisect.bisect_left(starts, start)]
            self._size -= len(data) + _OVERHEAD
