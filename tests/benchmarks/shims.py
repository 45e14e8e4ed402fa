"""The shims beside their peers, on four CPU ranks over gloo. Needs Linux and fairscale.

    python -m tests.benchmarks.shims [--ranks N] [--rounds N] [--only WORD...] [--cpu-time]

In each round the contenders take turns, and the order changes from round to round. A figure is the median over the
rounds, for the slower or larger rank. fairscale's FSDP runs on the stand-ins of `compat.testing.fairscale_on_cpu`.
"""

import argparse
import ctypes
import functools
import gc
import importlib
import os
import re
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import fairscale
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from compat.testing import fairscale_on_cpu, run_ranks
from tests.nn.traffic import Collective, GradientMemory, count_gathers, recorded_collectives

PAIR = ["compat", "fairscale"]
MEASURES = ["fsdp", "ddp", "tiny", "consolidate", "memory", "gradients", "traffic"]
MICRO_BATCHES = 4
MEMORY_ROUNDS = 3
CONSOLIDATION_ROUNDS = 5
M_MMAP_THRESHOLD = -3  # from glibc's malloc.h

Samples = dict[str, list[float]]  # by contender, one value for each round


class Size(NamedTuple):
    width: int
    layers: int
    vocabulary: int
    tokens: int  # in a rank's batch


REALISTIC = Size(width=512, layers=8, vocabulary=8192, tokens=128)
TINY_TENSORS = Size(width=32, layers=32, vocabulary=64, tokens=16)


class Transformer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embed = nn.Embedding(size.vocabulary, size.width)
        self.blocks = nn.Sequential()
        for _ in range(size.layers):
            self.blocks.append(nn.TransformerEncoderLayer(size.width, 8, 4 * size.width, 0.0, norm_first=True))
        self.head = nn.Linear(size.width, size.vocabulary)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.head(self.blocks(self.embed(tokens))), tokens.roll(1))


class Trainer(NamedTuple):
    model: nn.Module
    optimizer: Any
    size: Size

    def step(self, micro_batches: int = 1) -> None:
        self.model.zero_grad()  # on the wrapper, where fairscale's default buckets survive it
        for _ in range(micro_batches - 1):
            with self.model.no_sync():
                self.backward()
        self.backward()
        self.optimizer.step()

    def backward(self) -> None:
        self.model(torch.randint(self.size.vocabulary, (self.size.tokens,))).backward()


def fsdp(contender: str, size: Size, **options: Any) -> Trainer:
    """Each block in a wrapper, and one around the model."""
    model: Any = Transformer(size)
    if contender == "fully_shard":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
    else:
        if contender == "fairscale":
            fairscale_on_cpu.install()
        wrap = functools.partial(importlib.import_module(f"{contender}.nn").FullyShardedDataParallel, **options)
        model.blocks = nn.Sequential(*map(wrap, model.blocks))
        model = wrap(model)
    return Trainer(model, torch.optim.AdamW(model.parameters(), lr=1e-4), size)


def sharded_ddp(contender: str, size: Size, **options: Any) -> Trainer:
    """The contender "compat" has `shard_gradients=True`, and "default" is compat without it."""
    library = "fairscale" if contender == "fairscale" else "compat"
    if library == "compat":
        options["shard_gradients"] = contender == "compat"
    model = Transformer(size)
    optimizer = importlib.import_module(f"{library}.optim").OSS(model.parameters(), torch.optim.AdamW, lr=1e-4)
    wrap = importlib.import_module(f"{library}.nn").ShardedDataParallel
    return Trainer(wrap(model, optimizer, **options), optimizer, size)


def in_turns(contenders: Sequence[str], rounds: int) -> Iterator[str]:
    for index in range(rounds):
        yield from reversed(contenders) if index % 2 else contenders


def resident_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def row(measure: str, ours: list[float], theirs: list[float], unit: str, target: float | None = None) -> str:
    ratio = statistics.median(one / other for one, other in zip(ours, theirs, strict=True))
    figures = " | ".join(f"{statistics.median(samples):,.0f} {unit}".strip() for samples in (ours, theirs))
    verdict = "" if target is None else f"at most {target}"
    if target is not None and ratio > target:
        verdict += ", missed"
    return f"| {measure} | {figures} | {ratio:.2f} | {verdict} |"


class Benchmark(NamedTuple):
    """Each public method gives rows of the table."""

    ranks: int
    rounds: int
    clock: Callable[[], float]

    def fsdp(self) -> Iterator[str]:
        build = functools.partial(fsdp, size=REALISTIC)
        samples = self._milliseconds(build, Trainer.step, ["fairscale", "compat", "fully_shard"], self.rounds)
        yield row("FSDP step", samples["compat"], samples["fairscale"], "ms", 1.15)
        yield row("FSDP step, against `fully_shard`", samples["compat"], samples["fully_shard"], "ms", 1.05)

    def ddp(self) -> Iterator[str]:
        return self._sharded_ddp_steps("ShardedDataParallel step", REALISTIC, self.rounds)

    def tiny(self) -> Iterator[str]:
        return self._sharded_ddp_steps("ShardedDataParallel step, tiny tensors", TINY_TENSORS, 5 * self.rounds)

    def consolidate(self) -> Iterator[str]:
        build = functools.partial(sharded_ddp, size=REALISTIC)
        samples = self._milliseconds(build, lambda t: t.optimizer.consolidate_state_dict(), PAIR, CONSOLIDATION_ROUNDS)
        yield row("`consolidate_state_dict`", samples["compat"], samples["fairscale"], "ms", 0.5)

    def memory(self) -> Iterator[str]:
        for title, build in (("FSDP", fsdp), ("ShardedDataParallel with `shard_gradients`", sharded_ddp)):
            samples = self._peak_mib(build)
            yield row(f"Peak resident memory, {title}", samples["compat"], samples["fairscale"], "MiB", 1.1)

    def gradients(self) -> Iterator[str]:
        samples = self._gradient_mib([*PAIR, "default"])
        yield row("Peak gradient memory, default", samples["default"], samples["fairscale"], "MiB")
        yield row("Peak gradient memory, `shard_gradients`", samples["compat"], samples["fairscale"], "MiB", 1.1)
        samples = self._gradient_mib(PAIR, reduce_buffer_size=0)
        yield row("The same, both with `reduce_buffer_size=0`", samples["compat"], samples["fairscale"], "MiB", 1.1)

    def traffic(self) -> Iterator[str]:
        for passes in (1, MICRO_BATCHES):
            step = "a step" if passes == 1 else f"a step of {passes} micro-batches"
            sent = self._collectives(sharded_ddp, passes)
            yield row(f"Collectives in {step}, `shard_gradients`", *([len(each)] for each in sent), "", 1)
            yield row("Their size", *([sum(c.nbytes for c in each) / 1024] for each in sent), "KiB", 1)
            for reshards in (True, False):
                sent = self._collectives(functools.partial(fsdp, reshard_after_forward=reshards), passes)
                title = f"Gathers in {step}, FSDP with `reshard_after_forward={reshards}`"
                yield row(title, *([count_gathers(each)] for each in sent), "", 1)

    def _sharded_ddp_steps(self, title: str, size: Size, rounds: int) -> Iterator[str]:
        build = functools.partial(sharded_ddp, size=size)
        samples = self._milliseconds(build, Trainer.step, ["default", "fairscale", "compat"], rounds)
        yield row(f"{title}, default", samples["default"], samples["fairscale"], "ms", 1.05)
        yield row(f"{title}, `shard_gradients`", samples["compat"], samples["fairscale"], "ms", 1.05)

    def _on_ranks(self, measure: Callable[[], Samples]) -> Samples:
        ranks = run_ranks(lambda rank: measure(), self.ranks, timeout=1800)
        return {name: list(map(max, *(samples[name] for samples in ranks))) for name in ranks[0]}

    def _milliseconds(
        self, build: Callable[[str], Trainer], work: Callable[[Trainer], None], contenders: Sequence[str], rounds: int
    ) -> Samples:
        def measure() -> Samples:
            trainers = {contender: build(contender) for contender in contenders}
            for trainer in [*trainers.values()] * 2:
                trainer.step()
            samples: Samples = {contender: [] for contender in contenders}
            for contender in in_turns(contenders, rounds):
                dist.barrier()
                start = self.clock()
                work(trainers[contender])
                samples[contender].append(1000 * (self.clock() - start))
            return samples

        return self._on_ranks(measure)

    def _peak_mib(self, build: Callable[[str, Size], Trainer]) -> Samples:
        """What building and two steps add to a new rank's resident memory."""

        def measure(contender: str) -> Samples:
            ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**16)  # a freed tensor goes back to the system at once
            build(contender, TINY_TENSORS._replace(layers=1)).step()  # loads the code
            gc.collect()
            before, trainer = resident_mib("VmRSS"), build(contender, REALISTIC)
            trainer.step()
            trainer.step()
            return {contender: [resident_mib("VmHWM") - before]}

        samples: Samples = {contender: [] for contender in PAIR}
        for contender in in_turns(PAIR, MEMORY_ROUNDS):
            samples[contender] += self._on_ranks(functools.partial(measure, contender))[contender]
        return samples

    def _gradient_mib(self, contenders: Sequence[str], **options: Any) -> Samples:
        """The peak of each of the first steps, the very first included."""

        def measure() -> Samples:
            samples: Samples = {contender: [] for contender in contenders}
            for contender in contenders:
                trainer = sharded_ddp(contender, REALISTIC, **options)
                memory = GradientMemory(trainer.model)
                for _ in range(MEMORY_ROUNDS):
                    memory.peak_bytes = 0
                    trainer.step()
                    samples[contender].append(memory.peak_bytes / 2**20)
            return samples

        return self._on_ranks(measure)

    def _collectives(self, build: Callable[[str, Size], Trainer], micro_batches: int) -> list[list[Collective]]:
        """The first rank's collectives in the second step, for compat and for fairscale."""

        def record(contender: str) -> list[Collective]:
            trainer = build(contender, REALISTIC._replace(tokens=1))
            trainer.step()
            with recorded_collectives() as collectives:
                trainer.step(micro_batches)
            return collectives

        return run_ranks(lambda rank: list(map(record, PAIR)), self.ranks, timeout=1800)[0]


def describe(size: Size) -> str:
    with torch.device("meta"):
        counts = [parameter.numel() for parameter in Transformer(size).parameters()]
    return f"{sum(counts) / 1e6:.1f} M parameters in {len(counts)} tensors, {size.tokens} tokens a rank"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=15, help="of the timed steps")
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=MEASURES)
    parser.add_argument("--cpu-time", action="store_true", help="count a rank's CPU time, for a busy machine")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(
        f"torch {torch.__version__}, fairscale {fairscale.__version__}, {options.ranks} ranks, {os.cpu_count()} cores."
    )
    print(f"A transformer of {describe(REALISTIC)}. With tiny tensors: {describe(TINY_TENSORS)}.")
    print(f"Times are {'CPU' if options.cpu_time else 'wall-clock'} times.\n")
    print("| Measure | compat | fairscale | Ratio | Target |\n|---|---|---|---|---|")
    benchmark = Benchmark(options.ranks, options.rounds, time.process_time if options.cpu_time else time.perf_counter)
    for measure in options.only:
        for line in getattr(benchmark, measure)():
            print(line, flush=True)


if __name__ == "__main__":
    main()
