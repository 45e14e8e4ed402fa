"""Measure what migration_guide/performance.md states.

    python -m tests.benchmarks.scale [--rounds 2] [--folder DIR] [PART ...]

The parts are shards, live and growth. `largest` takes several minutes and some GiB of memory, and runs only when it
is named. The folder needs room for 12 GiB.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

PARTS = ("shards", "live", "growth")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--folder", type=Path, help="on the disk to measure; default: the temporary folder")
    arguments = parser.parse_args()
    for part in arguments.parts or PARTS:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
            subprocess.run([sys.executable, "-m", f"{__package__}.{part}", scratch, str(arguments.rounds)], check=True)
        print(flush=True)


if __name__ == "__main__":
    main()
