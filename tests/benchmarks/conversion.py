"""Time conversion against a direct write of as many bytes, and against fairscale's merge.

    python -m tests.benchmarks.conversion [--gib 4] [--rounds 3] [--folder DIR] [CASE ...]

Every time is that of a whole command, with its checks on. Rounds alternate between the baseline and what is measured,
and a ratio is the median of the rounds' ratios. The folder needs room for twice the largest input.
"""

import argparse
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

MAKE_SHARDS, MAKE_LLAMA = (Path(__file__).with_name(name) for name in ("make_shards.py", "make_llama.py"))
FAIRSCALE_MERGE = """
import glob, os, sys, torch
from fairscale.nn import FullyShardedDataParallel
shards = [torch.load(path) for path in sorted(glob.glob(sys.argv[1] + "/*.pt"))]
whole = FullyShardedDataParallel.consolidate_shard_weights([s["weights"] for s in shards], [s["meta"] for s in shards])
torch.save(whole, sys.argv[2])
os.fsync(os.open(sys.argv[2], os.O_RDONLY))
"""
OPEN_FILES = 256
BASELINE = "the direct write"


class Case(NamedTuple):
    making: list  # a script and its options
    runs: dict[str, list[str] | None]  # options of convert, or None for fairscale's merge
    gib: float | None = None


def cases():
    formats = {name: ["--format", name] for name in ("safetensors", "pt", "dcp", "transformers")}
    safetensors, weights = {"safetensors": formats["safetensors"]}, [MAKE_SHARDS, "--no-optimizer"]
    cast = {"safetensors, `--dtype bfloat16`": [*formats["safetensors"], "--dtype", "bfloat16"]}
    with_state = {name: formats[name] for name in ("pt", "dcp")}
    two_parts, eight_parts = ({f"{count} parts": ["--format", "meta", "--parts", str(count)]} for count in (2, 8))
    return {
        "llama": Case([MAKE_LLAMA], {"transformers": formats["transformers"], **two_parts}),
        "whole-llama": Case([MAKE_LLAMA, "--parts", "1"], eight_parts),
        "weights": Case(weights, {**safetensors, **with_state, **cast, "fairscale's merge": None}),
        "optimizer": Case([MAKE_SHARDS], with_state),
        "one-wrapper": Case([*weights, "--one-wrapper"], safetensors),
        "large": Case([MAKE_LLAMA], {"transformers": formats["transformers"]}, 16),
    }


def measure(command, output):
    """Seconds and peak resident MiB. The output is removed afterwards, outside the time."""
    os.sync()
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        raise SystemExit(f"failed: {command}")
    shutil.rmtree(output) if output.is_dir() else output.unlink()
    return seconds, usage.ru_maxrss / 1024


def run_case(name, case, folder, gib, rounds):
    source, output = folder / "source", folder / "output"
    source.mkdir()
    subprocess.run([sys.executable, *case.making, source, "--gib", str(gib)], check=True)
    blocks = sum(path.stat().st_size for path in source.iterdir()) // 2**22
    direct = ["bs=4M", f"count={blocks}", "oflag=direct", "conv=fsync", "status=none"]
    commands = {BASELINE: ["dd", "if=/dev/zero", f"of={output}", *direct]}
    for label, options in case.runs.items():
        convert = ["-m", "compat.migrate", "convert", source, "-o", output, *(options or ())]
        commands[label] = [sys.executable, *(["-c", FAIRSCALE_MERGE, source, output] if options is None else convert)]
    results = {label: [] for label in commands}
    for _ in range(rounds):
        for label, command in commands.items():
            results[label].append(measure(command, output))
    shutil.rmtree(source)
    baselines = [seconds for seconds, _ in results[BASELINE]]
    for label, own in results.items():
        times = [seconds for seconds, _ in own]
        ratio = statistics.median(seconds / baseline for seconds, baseline in zip(times, baselines, strict=True))
        spread = f"{statistics.median(times):.1f} ({min(times):.1f} to {max(times):.1f})"
        peak = "" if label == BASELINE else f"{max(peak for _, peak in own):.0f}"
        print(f"| {name}, {gib:g} GiB | {label} | {spread} | {ratio:.2f} | {peak} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"some of: {', '.join(cases())}")
    parser.add_argument("--gib", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="on the disk to measure; default: the temporary folder")
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    print("| Input | Run | Seconds | Ratio | Peak MiB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        for name in arguments.cases or cases():
            case = cases()[name]
            run_case(name, case, Path(scratch), case.gib or arguments.gib, arguments.rounds)


if __name__ == "__main__":
    main()
