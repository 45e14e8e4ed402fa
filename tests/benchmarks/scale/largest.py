"""The time and the memory of `inspect` for the largest inputs that the limits are meant for."""

import gc
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

CASES = {
    "A dcp folder of 723 parameters with Adam from 128 ranks": ("dcp_folder", 723, 128),
    "The same from 1,024 ranks": ("dcp_folder", 723, 1024),
}


def make(folder, maker, *counts):
    """In a process of its own, because a child's peak memory starts at its parent's."""
    from tests.benchmarks.scale import inputs

    gc.disable()
    getattr(inputs, maker)(folder, *counts)


def main(folder):
    print("| Input | `.metadata`, MiB | CPU seconds | Peak MiB |\n|---|---|---|---|")
    for label, recipe in CASES.items():
        maker = multiprocessing.Process(target=make, args=(folder, *recipe))
        maker.start()
        maker.join()
        command = [sys.executable, "-m", "compat.migrate", "inspect", folder]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        if status or maker.exitcode:
            raise SystemExit(f"failed: {label}")
        size, seconds = (folder / ".metadata").stat().st_size >> 20, usage.ru_utime + usage.ru_stime
        print(f"| {label} | {size} | {seconds:.0f} | {usage.ru_maxrss >> 10} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
