"""`load` and `save` of a `fully_shard` model with Adam on two ranks, beside stock `dcp.load` and `dcp.save`."""

import gc
import os
import shutil
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

from compat.checkpoint import load, save
from compat.testing import run_ranks

MODELS = {"wide": (1024, 6), "deep": (128, 24)}  # the width and the number of a transformer's layers


def trained(width, layers):
    model = nn.Sequential(*(nn.TransformerEncoderLayer(width, 4, 4 * width) for _ in range(layers)))
    for module in (*model, model):
        fully_shard(module)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(2, 1, width)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def timed(function, *arguments, **keywords):
    """The seconds until the last rank is done, and this rank's CPU seconds."""
    gc.collect()
    dist.barrier()
    start, cpu_start = time.perf_counter(), time.process_time()
    function(*arguments, **keywords)
    dist.barrier()
    return time.perf_counter() - start, time.process_time() - cpu_start


def in_order(time_own, time_stock, is_stock_first):
    """Our times and stock's, whichever side runs first."""
    if is_stock_first:
        stock_times = time_stock()
        return time_own(), stock_times
    return time_own(), time_stock()


def one_round(folder, model, optimizer, is_stock_first):
    """Both readers get one folder, and find it in the page cache. Stock's time is without `get_state_dict`."""
    stock, ours = folder / "stock", folder / "ours"
    times = {}
    times["`save`"] = in_order(
        lambda: timed(save, ours, model, optimizer),
        lambda: timed(dcp.save, state_of(model, optimizer), checkpoint_id=stock),
        is_stock_first,
    )
    for label, source in (("`load` of `save`'s folder", ours), ("`load` of stock's folder", stock)):
        for file in source.iterdir():
            file.read_bytes()
        times[label] = in_order(
            lambda source=source: timed(load, source, model, optimizer),
            lambda source=source: timed(dcp.load, state_of(model, optimizer), checkpoint_id=source),
            is_stock_first,
        )
    if dist.get_rank() == 0:
        shutil.rmtree(stock)
        shutil.rmtree(ours)
        os.sync()
    return times


def report(folder, rounds, width, layers):
    model, optimizer = trained(width, layers)
    one_round(folder, model, optimizer, is_stock_first=False)  # it has the imports
    results = [one_round(folder, model, optimizer, is_stock_first=number % 2 == 1) for number in range(rounds)]
    parameters = list(model.parameters())
    size = f"{12 * sum(own.numel() for own in parameters) / 2**20:.0f} MiB, {len(parameters)} parameters"
    for label in results[0] if dist.get_rank() == 0 else ():
        pairs = [own[label] for own in results]
        seconds = [f"{statistics.median(pair[side][0] for pair in pairs):.2f}" for side in (0, 1)]
        ratios = [f"{statistics.median(ours[kind] / stock[kind] for ours, stock in pairs):.2f}" for kind in (0, 1)]
        print(f"| {size} | {label} | {' | '.join(seconds + ratios)} |", flush=True)


def main(folder, rounds):
    print(
        "| Model with Adam | Run | Seconds | Stock | Ratio | Ratio of CPU time |\n|---|---|---|---|---|---|", flush=True
    )
    for shape in MODELS.values():
        run_ranks(lambda rank, shape=shape: report(folder, rounds, *shape), 2, timeout=1200)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
