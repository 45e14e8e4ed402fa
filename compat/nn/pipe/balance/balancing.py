"""Choose a Pipe's `balance` by measuring copies of the layers, one at a time."""

import torch
from torch import nn

from compat._collectives import current_accelerator
from compat._imports import mirror_fairscale
from compat.nn.pipe._batches import Batch
from compat.nn.pipe.balance import blockpartition, profile


def balance_by_time(
    partitions: int,
    module: nn.Sequential,
    sample: Batch,
    *,
    timeout: float = 1.0,
    device: torch.device | int | str | None = None,
) -> list[int]:
    """The numbers of layers for partitions that take about as long each. It measures for `timeout` seconds."""
    times = profile.profile_times(module, sample, timeout, _or_default(device))
    return [len(block) for block in blockpartition.solve(times, partitions)]


def balance_by_size(
    partitions: int,
    module: nn.Sequential,
    input: Batch,
    *,
    chunks: int = 1,
    param_scale: float = 2.0,
    device: torch.device | int | str | None = None,
) -> list[int]:
    """The numbers of layers for partitions that need about as much memory each.

    `input` is a whole batch. Parameters count `param_scale` times: 2 with their gradients, and 4 with Adam's state too.
    """
    sizes = profile.profile_sizes(module, input, chunks, param_scale, _or_default(device))
    return [len(block) for block in blockpartition.solve(sizes, partitions)]


def _or_default(device: torch.device | int | str | None) -> torch.device:
    return current_accelerator() if device is None else torch.device(device)


mirror_fairscale(__name__)
