"""Progress of long work, on a terminal's stderr and nowhere else."""

import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Advance = Callable[[int], Any]  # told of each block's bytes


def unobserved(count: int) -> None:
    """The `Advance` of work that shows no progress."""


@contextmanager
def progress_bar(label: str, total: int | None, enabled: bool, unit: str = "B") -> Iterator[Advance]:
    if not enabled or sys.stderr is None or not sys.stderr.isatty():
        yield unobserved
        return
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # its default lock starts a process
    scale = {"unit_scale": True, "unit_divisor": 1024} if unit == "B" else {"delay": 0.5}
    columns, rows = shutil.get_terminal_size()  # tqdm shows nothing on a terminal that reports no size
    with tqdm(
        desc=label, total=total, unit=unit, leave=False, ncols=(columns or 80) - 1, nrows=rows or 24, **scale
    ) as bar:
        lock = threading.Lock()

        def advance(count: int) -> None:
            with lock:
                bar.update(count)

        yield advance
