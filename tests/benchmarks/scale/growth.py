"""What ten times the tensors, wrappers, files or ranks cost in CPU time, without Python's start."""

import gc
import logging
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from compat.checkpoint import convert, load, save, verify
from tests.benchmarks.scale import inputs


class Case(NamedTuple):
    count: int
    make: Callable  # from a folder and a count
    model: Callable | None = None  # from a count, for `load` and `save`
    needs_model: bool = False


CASES = {
    "tensors in FSDP shards": Case(
        100, lambda folder, n: inputs.fsdp_shards(folder, 2, n // 2, 2), lambda n: inputs.plain_model(2, n // 2)
    ),
    "tensors in OSS's files": Case(
        100, lambda folder, n: inputs.oss_files(folder, 2, n // 2, 2), lambda n: inputs.plain_model(2, n // 2), True
    ),
    "wrappers in FSDP shards": Case(
        100, lambda folder, n: inputs.fsdp_shards(folder, n, 1, 2), lambda n: inputs.plain_model(n, 1)
    ),
    "wrappers without metadata": Case(
        100, lambda folder, n: inputs.fsdp_shards(folder, n, 1, 2, False), lambda n: inputs.plain_model(n, 1), True
    ),
    "wrappers in a gathered file": Case(
        100, lambda folder, n: inputs.fsdp_gathered(folder, n, 1), lambda n: inputs.plain_model(n, 1)
    ),
    "files under an index": Case(100, lambda folder, n: inputs.indexed_safetensors(folder, n, 2)),
    "ranks of FSDP": Case(96, lambda folder, n: inputs.fsdp_shards(folder, 2, 2, n)),
    "ranks of OSS, and tensors": Case(
        50, lambda folder, n: inputs.oss_files(folder, n, 2, n), lambda n: inputs.plain_model(n, 2), True
    ),
    "ranks of a dcp folder": Case(100, lambda folder, n: inputs.dcp_folder(folder, 2, n)),
}
RUNS = ("to pt", "to dcp", "verify", "load", "save")
WITH_EVERY_RUN = "tensors in FSDP shards"  # how dcp is written does not depend on the source


def runs_of(case, count, folder):
    source = folder / "source"
    source.mkdir(parents=True)
    case.make(source, count)
    live = case.model and case.model(count)
    options = {"progress": False, **({"model": lambda: live} if case.needs_model else {})}
    runs = {
        "to pt": lambda: convert(source, folder / "out.pt", overwrite=True, **options),
        "to dcp": lambda: convert(source, folder / "out", overwrite=True, **options),
        "verify": lambda: verify(source, folder / "out.pt", **options),
    }
    if live:
        runs |= {"load": lambda: load(source, *live), "save": lambda: save(folder / "saved", *live)}
    return runs


def cpu_seconds(run):
    gc.collect()
    start = time.process_time()
    run()
    return time.process_time() - start


def main(folder, rounds):
    """A ratio is that of the least times. Three small runs, of which the mean counts, alternate with a large one."""
    logging.disable(logging.WARNING)
    gc.freeze()  # or a run's time depends on whether the collector happens to walk torch's objects
    print(f"| Ten times the | From | {' | '.join(RUNS)} |\n|{'---|' * (len(RUNS) + 2)}")
    for name in CASES:
        count, cells = CASES[name].count, dict.fromkeys(RUNS, "")
        small, large = (runs_of(CASES[name], own, folder / name / str(own)) for own in (count, 10 * count))
        for run in (run for run in small if name == WITH_EVERY_RUN or run not in ("to dcp", "save")):
            times = [
                (statistics.mean(map(cpu_seconds, [small[run]] * 3)), cpu_seconds(large[run])) for _ in range(rounds)
            ]
            less, more = map(min, zip(*times, strict=True))
            cells[run] = f"{more / less:.1f}"
        print(f"| {name} | {count} | {' | '.join(cells.values())} |", flush=True)
        shutil.rmtree(folder / name)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
