"""End a rank together with everything that it started."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterable
from pathlib import Path

_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_TO_DIE = 5


def lead_family(parent: int) -> None:
    """Make this process's descendants easy to find, and end them all if `parent` is killed before it can."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        _send(signal.SIGKILL, _descendants([os.getpid()]))
        os.killpg(0, signal.SIGKILL)

    os.setpgid(0, 0)
    threading.Thread(target=watch, daemon=True).start()


def kill_families(leaders: list[int], alive: list[int]) -> None:
    """Kill the process groups of `leaders`, and whatever has left them. The caller still has to reap those `alive`."""
    groups = [-leader for leader in leaders]
    _send(signal.SIGSTOP, [*alive, *groups])  # so that none starts another process, or sees its peers go
    descendants = _descendants(leaders)
    _send(signal.SIGKILL, [*descendants, *alive, *groups])
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while descendants and descendants & _running().keys() and time.monotonic() < deadline:
        time.sleep(0.01)


def _send(number: int, targets: Iterable[int]) -> None:
    for target in targets:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a zombie
            os.kill(target, number)


def _descendants(leaders: list[int]) -> set[int]:
    """The processes that the leaders started, and those in their groups, through any number of generations."""
    running, family = _running(), set(leaders)
    size = 0
    while len(family) > size:
        size = len(family)
        family.update([pid for pid, parent_and_group in running.items() if not family.isdisjoint(parent_and_group)])
    return family - set(leaders)


def _running() -> dict[int, tuple[int, int]]:
    """Each process's parent and group. Without /proc it is empty, and process groups alone do the work."""
    links = {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            state, parent, group = (path / "stat").read_bytes().rpartition(b")")[2].split()[:3]
            if state != b"Z":
                links[int(path.name)] = int(parent), int(group)
    return links
