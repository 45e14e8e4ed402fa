"""Run one job on a few threads, so that reading, checksums and writing overlap."""

import contextvars
import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar

T = TypeVar("T")


_THREADS = 3  # one more than two cores, because one of them usually waits for the disk
_QUICK_READ_SECONDS = 0.0005


class ShortReads:
    """Threads that all make short reads from the page cache spend their time passing the GIL, so they take turns.

    They stop doing so while reads have to wait for a disk or a network.
    """

    def __init__(self) -> None:
        self._lock, self._are_quick = threading.RLock(), False

    @contextmanager
    def turn(self, reads: int) -> Iterator[None]:
        with self._lock if self._are_quick else nullcontext():
            start = time.perf_counter()
            yield
            self._are_quick = time.perf_counter() - start < reads * _QUICK_READ_SECONDS


def in_parallel(work: Callable[[Iterator[T]], None], items: Iterable[T]) -> None:
    """Threads draw from one iterator. After a failure or Ctrl-C they stop, and only then is it raised."""
    remaining = iter(list(items))  # a list's iterator can be shared between threads
    failures: list[BaseException] = []
    torch = sys.modules.get("torch")

    def run(busy: threading.Lock) -> None:
        try:
            if torch is not None:
                # After a fork, a thread's first operation rebuilds torch's thread pool, and two at once fail.
                # This call does it while it holds the GIL.
                torch.get_num_threads()
            with busy:
                work(itertools.takewhile(lambda _: not failures, remaining))
        except BaseException as error:
            failures.append(error)

    own_lock, *helper_locks = (threading.Lock() for _ in range(_THREADS))
    helpers = [
        threading.Thread(target=contextvars.copy_context().run, args=[run, lock], daemon=True) for lock in helper_locks
    ]
    try:
        for thread in helpers:
            thread.start()
        run(own_lock)
        for thread in helpers:
            thread.join()
    except BaseException as error:
        failures.insert(0, error)
        for lock in helper_locks:  # after an interrupted start or join, Python takes a running thread for dead
            with lock:
                pass
    if failures:
        raise failures[0]
