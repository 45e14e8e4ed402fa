"""Count what the commands ask of an S3 server, for a checkpoint of half a GiB with about 1,800 zip records.

python -m tests.benchmarks.stores [--gib 0.5] [--world-size 8] [--width 256] [--only TEXT]
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import s3fs

from tests.checkpoint.stores.s3_server import Server

COMMANDS = [
    "inspect s3://bench/shards",
    "convert s3://bench/shards -o {local}/out.pt",
    "convert s3://bench/shards -o {local}/out.safetensors",
    "convert s3://bench/shards -o s3://bench/out.pt",
    "convert s3://bench/shards.tar -o {local}/from-tar.pt",
    "convert s3://bench/shards -o s3://bench/dcp",
    "inspect s3://bench/dcp",
    "convert s3://bench/dcp -o {local}/from-dcp.pt",
]
# A child's peak memory starts at its parent's, so a small process stands between.
PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)"
)


def upload_checkpoint(folder, options):
    """Returns its size."""
    subprocess.run(
        [sys.executable, Path(__file__).with_name("make_shards.py"), folder / "shards", *options], check=True
    )
    with tarfile.open(folder / "shards.tar", "w") as archive:
        archive.add(folder / "shards", "shards")
    fs = s3fs.S3FileSystem()
    fs.mkdir("bench")
    fs.put(f"{folder}/", "bench/", recursive=True, batch_size=1)
    return sum(path.stat().st_size for path in (folder / "shards").iterdir())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", default="0.5")
    parser.add_argument("--world-size", default="8")
    parser.add_argument("--width", default="256")
    parser.add_argument("--only", default="", help="run the commands that hold this text")
    args = parser.parse_args()
    with contextlib.closing(Server()) as server, tempfile.TemporaryDirectory() as local:
        os.environ.update(server.environment)
        size = upload_checkpoint(
            Path(local), ["--gib", args.gib, "--world-size", args.world_size, "--width", args.width]
        )
        for command in (command for command in COMMANDS if args.only in command):
            server.take_log()
            words = [sys.executable, "-m", "compat.migrate", *command.format(local=local).split()]
            peak = subprocess.run([sys.executable, "-c", PEAK, *words], check=True, stdout=subprocess.PIPE).stdout
            log = server.take_log()
            share = sum(count for _, count in log) / size
            print(f"{command:56} {len(log):5} requests {share:7.1%} of the bytes {int(peak):4} MiB", flush=True)


if __name__ == "__main__":
    main()
