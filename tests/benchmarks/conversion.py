"""Time conversion against a direct write of as many bytes, and against fairscale's and torch's converters.

    python -m tests.benchmarks.conversion [--gib 4] [--rounds 3] [--folder DIR] [--no-peers] [CASE ...]

Every time is that of a whole command, with its checks on. Rounds alternate between the baseline and what is measured,
and a ratio is the median of the rounds' ratios. The folder needs room for twice the largest input.
"""

import argparse
import compileall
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

MAKE_SHARDS, MAKE_LLAMA, MAKE_DCP = (Path(__file__).with_name(f"make_{name}.py") for name in ("shards", "llama", "dcp"))
FAIRSCALE_MERGE = """
import glob, os, sys, torch
from fairscale.nn import FullyShardedDataParallel
shards = [torch.load(path) for path in sorted(glob.glob(sys.argv[1] + "/*.pt"))]
whole = FullyShardedDataParallel.consolidate_shard_weights([s["weights"] for s in shards], [s["meta"] for s in shards])
torch.save(whole, sys.argv[2])
os.fsync(os.open(sys.argv[2], os.O_RDONLY))
"""
TORCH_MERGE = """
import os, sys
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
dcp_to_torch_save(sys.argv[1], sys.argv[2])
os.fsync(os.open(sys.argv[2], os.O_RDONLY))
"""
OPEN_FILES = 256
BASELINE = "the direct write"


class Case(NamedTuple):
    making: list  # a script and its options
    runs: dict[str, list[str] | str]  # options of convert, or a peer's script
    gib: float | None = None
    has_checklist: bool = False


class Cost(NamedTuple):
    seconds: float
    user: float
    system: float
    peak_mib: float


def cases():
    formats = {name: ["--format", name] for name in ("safetensors", "pt", "dcp", "transformers")}
    safetensors, weights = {"safetensors": formats["safetensors"]}, [MAKE_SHARDS, "--no-optimizer"]
    cast = {"safetensors, `--dtype bfloat16`": [*formats["safetensors"], "--dtype", "bfloat16"]}
    with_state = {name: formats[name] for name in ("pt", "dcp")}
    two_parts, eight_parts = ({f"{count} parts": ["--format", "meta", "--parts", str(count)]} for count in (2, 8))
    return {
        "llama": Case([MAKE_LLAMA], {"transformers": formats["transformers"], **two_parts}),
        "whole-llama": Case([MAKE_LLAMA, "--parts", "1"], eight_parts),
        "weights": Case(weights, {**safetensors, **with_state, **cast, "fairscale's merge": FAIRSCALE_MERGE}),
        "optimizer": Case([MAKE_SHARDS], with_state),
        "one-wrapper": Case([*weights, "--one-wrapper"], safetensors),
        "checklist": Case([MAKE_LLAMA], {"transformers": formats["transformers"]}, has_checklist=True),
        "many-shards": Case([*weights, "--world-size", "992"], safetensors, 6),
        "dcp": Case([MAKE_DCP], {**safetensors, "`dcp_to_torch_save`": TORCH_MERGE}),
        "large": Case([MAKE_LLAMA], {"transformers": formats["transformers"]}, 16),
    }


def measure(command, output):
    """The cost of a command. The output is removed afterwards, outside the time."""
    os.sync()
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        raise SystemExit(f"failed: {command}")
    shutil.rmtree(output) if output.is_dir() else output.unlink()
    return Cost(seconds, usage.ru_utime, usage.ru_stime, usage.ru_maxrss / 1024)


def run_case(name, case, folder, gib, rounds, with_peers):
    source, output = folder / "source", folder / "output"
    source.mkdir()
    subprocess.run([sys.executable, *case.making, source, "--gib", str(gib)], check=True)
    if case.has_checklist:
        parts = sorted(path.name for path in source.glob("*.pth"))
        (source / "checklist.chk").write_bytes(subprocess.check_output(["md5sum", *parts], cwd=source))
    blocks = sum(path.stat().st_size for path in source.iterdir()) // 2**22
    direct = ["bs=4M", f"count={blocks}", "oflag=direct", "conv=fsync", "status=none"]
    commands = {BASELINE: ["dd", "if=/dev/zero", f"of={output}", *direct]}
    for label, options in case.runs.items():
        if isinstance(options, list):
            commands[label] = [sys.executable, "-m", "compat.migrate", "convert", source, "-o", output, *options]
        elif with_peers:
            commands[label] = [sys.executable, "-c", options, source, output]
    results = {label: [] for label in commands}
    for _ in range(rounds):
        for label, command in commands.items():
            results[label].append(measure(command, output))
    shutil.rmtree(source)
    for label, costs in results.items():
        print(f"| {name}, {gib:g} GiB | {label} | {figures(costs, results[BASELINE])} |", flush=True)


def figures(costs, baselines):
    times, user, system, peaks = zip(*costs, strict=True)
    ratio = statistics.median(seconds / baseline.seconds for seconds, baseline in zip(times, baselines, strict=True))
    spread = f"{statistics.median(times):.1f} ({min(times):.1f} to {max(times):.1f})"
    processor = f"{statistics.median(user):.1f} and {statistics.median(system):.1f}"
    return f"{spread} | {ratio:.2f} | {processor} | {max(peaks):.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"some of: {', '.join(cases())}")
    parser.add_argument("--gib", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="on the disk to measure; default: the temporary folder")
    parser.add_argument("--no-peers", action="store_true", help="leave out the other converters, which take minutes")
    arguments = parser.parse_args()
    compileall.compile_dir(Path(__file__).parents[2] / "compat", quiet=1)  # as an installation does
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    print("| Input | Run | Seconds | Ratio | CPU seconds, user and system | Peak MiB |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        for name in arguments.cases or cases():
            case = cases()[name]
            run_case(name, case, Path(scratch), case.gib or arguments.gib, arguments.rounds, not arguments.no_peers)


if __name__ == "__main__":
    main()
