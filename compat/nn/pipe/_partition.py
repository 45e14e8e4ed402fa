"""One partition's work on one micro-batch, with the skips that enter and leave it."""

import torch
from torch import nn

from compat.nn.pipe._batches import Batch, as_batch
from compat.nn.pipe.skip.skippable import Skippable
from compat.nn.pipe.skip.tracker import SkipName, Skips, SkipTracker, use_skip_tracker


def skips_popped_by(partition: nn.Module) -> list[SkipName]:
    """The skips that the layers of a partition pop, at any depth."""
    names = []
    for layer in partition.modules():
        if isinstance(layer, Skippable):
            names += layer.poppable()
    return names


def take_skips(waiting: Skips, names: list[SkipName], device: torch.device) -> Skips:
    """Take those of the named skips that are waiting, and move them straight to the device that needs them."""
    taken = {}
    for name in names:
        if name in waiting:
            skip = waiting.pop(name)
            taken[name] = skip.to(device) if isinstance(skip, torch.Tensor) else skip
    return taken


def run_partition(partition: nn.Module, batch: Batch, skips: Skips, name: str) -> tuple[Batch, Skips]:
    """The partition's output, and the skips that it leaves for later ones. `name` is what errors call the partition."""
    tracker = SkipTracker(dict(skips))
    with use_skip_tracker(tracker):
        output = partition(batch)
    return as_batch(output, f"The output of {name}"), tracker.tensors
