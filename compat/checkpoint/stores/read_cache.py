"""Turn many short reads of remote files into few requests, in bounded memory.

The structure of a file is fetched in scraps. Its tensors are fetched in windows, the next while the last is read.
"""

import bisect
import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import PurePath

from compat.checkpoint.stores.scraps import Scraps

Fetch = Callable[[PurePath, int, int, int], bytes]  # from a path, the file's size, a start and a stop

_BUDGET = 128 * 2**20  # for all windows
_LEAST_WINDOW, _MOST_WINDOW = 2**16, 8 * 2**20
_WINDOWS_PER_FILE = 2.5  # one that is being read, the next, and some room
_MOST_AHEAD = 4
_MOST_REQUESTS = 8
_LEAST_SCRAP, _MOST_SCRAP = 2**10, 2**20
_LEAST_END, _MOST_END = 2**14, 2**18  # containers keep their structure at the start and at the end of a file
_SHORT_READ = 64  # a number or a header: it says nothing about what is read next
_LONGEST_GAP = 2**12


@dataclass(eq=False)
class _Window:
    """A range of one file that was fetched ahead of the reads."""

    path: PurePath
    start: int
    stop: int
    continues: bool  # it starts where another one ends
    data: Future[bytes] | None = field(default_factory=Future)  # None once it has been dropped
    used: int = 0
    reads: list[tuple[int, int]] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def is_under_way(self) -> bool:
        return self.used * 4 >= self.size

    @property
    def is_used_up(self) -> bool:
        return self.used >= self.size * 0.98  # headers lie between the tensors

    def gaps(self) -> Iterator[tuple[int, int]]:
        position = self.start
        for start, stop in [*sorted(self.reads), (self.stop, self.stop)]:
            if position < start:
                yield position, start
            position = max(position, stop)


def _share_of(files: int) -> int:
    return int(_BUDGET / _WINDOWS_PER_FILE / max(files, 1))


class ReadCache:
    """Answers reads from windows that it fetches ahead.

    Windows widen while they are used up, and narrow when one has to be dropped before it was half read.
    """

    def __init__(self, fetch: Fetch, is_concurrent: bool) -> None:
        self._fetch, self._lock = fetch, threading.Lock()
        self._requests = threading.Semaphore(_MOST_REQUESTS if is_concurrent else 1)
        self._scraps = Scraps()
        self._windows: dict[PurePath, list[_Window]] = defaultdict(list)  # in order, and apart
        self._held: OrderedDict[_Window, None] = OrderedDict()  # the one that was read last comes last
        self._held_bytes = 0
        self._with_tensors: Counter[PurePath] = Counter()
        self._begun: set[PurePath] = set()  # a rank may read only a few of the files
        self._streams = 0  # their number, with an archive's members
        self._width = _MOST_WINDOW

    def expect_tensors(self, paths: Sequence[PurePath]) -> None:
        """These files are read side by side from now on. An archive is named once for each of its members."""
        with self._lock:
            self._with_tensors |= Counter(paths)
            self._width = min(max(_share_of(len(paths)), _LEAST_WINDOW), _MOST_WINDOW)

    def read_into(self, path: PurePath, size: int, offset: int, out: memoryview) -> int:
        position, stop = offset, min(offset + out.nbytes, size)
        is_short = out.nbytes <= _SHORT_READ
        while position < stop and (piece := self._piece(path, size, position, stop, is_short)):
            out[position - offset : position - offset + len(piece)] = piece
            position += len(piece)
        return position - offset

    def _piece(self, path: PurePath, size: int, start: int, stop: int, is_short: bool) -> memoryview:
        """Some bytes from `start` on. There are none if the file has shrunk."""
        with self._lock:
            window = self._window_at(path, start)
            if window is None or window.data is None:
                scrap_start, scrap = self._scraps.before(path, start)
                past_scrap = start - scrap_start - len(scrap)
                wants_window = path in self._with_tensors and not is_short
                if past_scrap < 0 and (stop <= scrap_start + len(scrap) or not wants_window):
                    return memoryview(scrap)[start - scrap_start : stop - scrap_start]
                if wants_window and window is not None:  # a second pass has begun
                    self._windows[path] = [kept for kept in self._windows[path] if kept.data is not None]
                window = self._open(path, size, start, stop - start) if wants_window else None
            if window is not None:
                data = window.data
                if not is_short:  # such bytes are often read again, so they stay as a scrap
                    self._note_read(window, size, start, min(stop, window.stop))
        if window is None:
            return self._new_scrap(path, size, start, stop, 0 if past_scrap else len(scrap))
        assert data is not None
        return memoryview(data.result())[start - window.start : stop - window.start]

    def _new_scrap(self, path: PurePath, size: int, start: int, stop: int, previous: int) -> memoryview:
        """`previous` is the length of the scrap that this one continues."""
        end = min(max(size // 256, _LEAST_END), _MOST_END)
        if start >= size - end or size <= 2 * end:
            first, last = 0 if size <= 2 * end else size - end, size
        else:
            length = max(end if start == 0 else _LEAST_SCRAP, min(previous, _MOST_SCRAP))
            first = start if previous else max(start - _LEAST_SCRAP, 0)  # a zip is read from its end
            last = min(max(stop + _LEAST_SCRAP, start + length + previous // 2), size)
        data = self._fetch(path, size, first, last)
        if data and len(data) <= 2 * _MOST_SCRAP:
            with self._lock:
                self._scraps.add(path, first, data)
        return memoryview(data)[start - first : stop - first]

    def _position(self, path: PurePath, offset: int) -> int:
        return bisect.bisect_right(self._windows[path], offset, key=lambda window: window.start)

    def _window_at(self, path: PurePath, offset: int) -> _Window | None:
        position, windows = self._position(path, offset), self._windows[path]
        return windows[position - 1] if position and offset < windows[position - 1].stop else None

    def _open(self, path: PurePath, size: int, start: int, needed: int) -> _Window:
        """Start to fetch a window. It ends where the next one begins, even if that has been read and dropped."""
        position, windows = self._position(path, start), self._windows[path]
        self._streams += 0 if path in self._begun else self._with_tensors[path]
        self._begun.add(path)
        free_from = windows[position - 1].stop if position else 0
        limit = windows[position].start if position < len(windows) else size
        stop = min(start + max(min(needed, _MOST_WINDOW), self._width), limit)
        stop = limit if limit - stop < self._width // 8 else stop
        start = free_from if start - free_from < min(_LEAST_WINDOW, self._width // 8) else start
        window = _Window(path, start, stop, continues=start == free_from)
        windows.insert(position, window)
        self._held[window] = None
        self._held_bytes += window.size
        threading.Thread(target=self._fill, args=(window.data, path, size, start, stop), daemon=True).start()
        self._make_room(window)
        return window

    def _fill(self, data: Future[bytes], path: PurePath, size: int, start: int, stop: int) -> None:
        try:
            with self._requests:
                data.set_result(self._fetch(path, size, start, stop))
        except BaseException as error:
            data.set_exception(error)

    def _note_read(self, window: _Window, size: int, start: int, stop: int) -> None:
        was_used_up, was_under_way = window.is_used_up, window.is_under_way
        window.used += stop - start
        if not was_used_up:
            window.reads.append((start, stop))
        self._held.move_to_end(window)
        if window.is_used_up and not was_used_up and window.continues:
            self._width = min(self._width * 5 // 4, max(_share_of(self._streams), _LEAST_WINDOW), _MOST_WINDOW)
        if window.continues and window.is_under_way and not was_under_way:
            following = window
            for _ in range(min(max(_share_of(self._streams) // _MOST_WINDOW, 1), _MOST_AHEAD)):
                if following.stop < size:
                    known = self._window_at(window.path, following.stop)
                    following = known or self._open(window.path, size, following.stop, 0)

    def _make_room(self, newest: _Window) -> None:
        while self._held_bytes > _BUDGET:
            used_up = (window for window in self._held if window.is_used_up)
            window = next(used_up, None) or next(iter(self._held))
            if window is newest:
                return
            self._drop(window)

    def _drop(self, window: _Window) -> None:
        """What was passed over stays as scraps, because the last checks read it."""
        data, window.data = window.data, None
        del self._held[window]
        self._held_bytes -= window.size
        if data is not None and data.done() and data.exception() is None:
            for start, stop in window.gaps():
                if stop - start <= _LONGEST_GAP:
                    self._scraps.add(window.path, start, data.result()[start - window.start : stop - window.start])
        window.reads = []
        if not window.is_used_up:
            del self._windows[window.path][self._position(window.path, window.start) - 1]
        if window.used * 2 < window.size:
            self._width = max(min(self._width, window.size // 2), _LEAST_WINDOW)
