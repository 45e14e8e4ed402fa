"""A small program that runs a command, and ends all its processes when it exits or when stdin is closed.

`prove` holds the other end of stdin, so nothing is left even if `prove` is killed. The exit status is the command's.
Ending a process group would not do: torchrun gives each worker a session of its own.
"""

import contextlib
import ctypes
import select
import subprocess
import sys

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_BETWEEN_LOOKS = 0.02
_SECONDS_TO_DIE = 5
_CLEANERS = ("torch_shm_manager", "multiprocessing.resource_tracker")
_MOST_ROUNDS = 5  # a process of another user's cannot be ended


def main(command: list[str]) -> int:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans become children of this process
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    while process.poll() is None and not select.select([sys.stdin], [], [], _SECONDS_BETWEEN_LOOKS)[0]:
        pass
    status = process.returncode or 0
    if process.returncode is None:
        _end_descendants(sparing_cleaners=True)
    for _ in range(_MOST_ROUNDS):
        _end_descendants(sparing_cleaners=False)
    return status if status >= 0 else 128 - status


def _end_descendants(*, sparing_cleaners: bool) -> None:
    """Kill the processes below this one, and wait a little for them and for those that are spared."""
    descendants = psutil.Process().children(recursive=True)
    targets = [process for process in descendants if not (sparing_cleaners and _is_cleaner(process))]
    # All stop before any is killed, so that none reports its peers' end, or starts them again.
    for action in (psutil.Process.suspend, psutil.Process.kill):
        for process in targets:
            with contextlib.suppress(psutil.Error):
                action(process)
    psutil.wait_procs(descendants, timeout=_SECONDS_TO_DIE)


def _is_cleaner(process: psutil.Process) -> bool:
    """Whether a process frees the shared memory of the others when they have died, and then ends by itself."""
    try:
        command = " ".join(process.cmdline())
    except psutil.Error:
        return False
    return any(cleaner in command for cleaner in _CLEANERS)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
