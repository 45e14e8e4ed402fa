"""The time and the memory of `inspect` for the largest inputs that the limits are meant for, beside torch's."""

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
READ_METADATA = "import sys, torch.distributed.checkpoint as dcp; dcp.FileSystemReader(sys.argv[1]).read_metadata()"


def make(folder, maker, *counts):
    """In a process of its own, because a child's peak memory starts at its parent's."""
    from tests.benchmarks.scale import inputs

    gc.disable()
    getattr(inputs, maker)(folder, *counts)


def cost_of(*arguments):
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {arguments}")
    return f"{usage.ru_utime + usage.ru_stime:.0f} CPU seconds, {usage.ru_maxrss >> 10:,} MiB"


def main(folder):
    print("| Input | `.metadata`, MiB | `inspect` | torch's `read_metadata` |\n|---|---|---|---|")
    for label, recipe in CASES.items():
        maker = multiprocessing.Process(target=make, args=(folder, *recipe))
        maker.start()
        maker.join()
        if maker.exitcode:
            raise SystemExit(f"failed: {label}")
        ours, torchs = cost_of("-m", "compat.migrate", "inspect", folder), cost_of("-c", READ_METADATA, folder)
        print(f"| {label} | {(folder / '.metadata').stat().st_size >> 20} | {ours} | {torchs} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
