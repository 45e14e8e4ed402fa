"""Convert 6 GiB in 992 shards, beside a direct write of as many bytes."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

MAKE_SHARDS = Path(__file__).parents[1] / "make_shards.py"
GIB, SHARDS = 6, 992


def measure(command, output):
    """Seconds and peak resident MiB. The output is removed afterwards, outside the time."""
    os.sync()
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    seconds = time.perf_counter() - start
    if status:
        raise SystemExit(f"failed: {command}")
    output.unlink()
    return seconds, usage.ru_maxrss / 1024


def main(folder, rounds):
    source, output = folder / "source", folder / "output.safetensors"
    size = ["--gib", str(GIB), "--world-size", str(SHARDS), "--no-optimizer"]
    subprocess.run([sys.executable, MAKE_SHARDS, source, *size], check=True)
    write = ["dd", "if=/dev/zero", f"of={output}", "bs=4M", f"count={GIB * 256}", "oflag=direct", "conv=fsync"]
    convert = [sys.executable, "-m", "compat.migrate", "convert", source, "-o", output]
    results = [(measure([*write, "status=none"], output)[0], *measure(convert, output)) for _ in range(rounds)]
    writes, conversions, peaks = zip(*results, strict=True)
    ratio = statistics.median(ours / direct for direct, ours, _ in results)
    print("| Input | Seconds | The direct write | Ratio | Peak MiB |\n|---|---|---|---|---|")
    spreads = [f"{statistics.median(own):.1f} ({min(own):.1f} to {max(own):.1f})" for own in (conversions, writes)]
    print(f"| {GIB} GiB in {SHARDS} shards | {' | '.join(spreads)} | {ratio:.2f} | {max(peaks):.0f} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
