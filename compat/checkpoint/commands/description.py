"""`inspect`: what a checkpoint is, from its structure alone."""

import shlex
from typing import Any

from compat.checkpoint import models
from compat.checkpoint.commands.reports import Description, summarise
from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.options import Reading
from compat.checkpoint.progress import progress_bar
from compat.checkpoint.sources.named import Source, located
from compat.checkpoint.sources.reader import read
from compat.checkpoint.stores import Location, StorageOptions


def inspect(
    source: Source, *, progress: bool = True, storage_options: StorageOptions = None, **reading_options: Any
) -> Description:
    """Describe a checkpoint. Raises the `CheckpointError` that `convert` would, unless only the values can show it."""
    return describe(located(source, storage_options), Reading(**reading_options), progress)


def describe(source: Source, reading: Reading, progress: bool = True) -> Description:
    sources = located(source)
    with progress_bar("reading", None, progress, unit=" files") as advance:
        checkpoint = read(sources, reading, advance=advance)
    models.notice_next_step(checkpoint)
    weights = {name: {"shape": list(t.shape), "dtype": t.dtype.name} for name, t in checkpoint.weights.items()}
    return Description(
        **summarise(checkpoint),
        needs_conversion=not checkpoint.origin.is_native,
        next_step=_next_step(checkpoint, sources.paths, reading),
        weights=weights,
    )


def _next_step(checkpoint: Checkpoint, sources: list[Location], reading: Reading) -> str:
    paths = [f"./{source}" if str(source).startswith("-") else str(source) for source in sources]
    name = "converted.pt" if checkpoint.optimizer else "converted.safetensors"
    command = shlex.join(["python", "-m", "compat.migrate", "convert", *paths, *reading.as_flags(), "-o", name])
    if not checkpoint.origin.is_native:
        return command
    advice = checkpoint.origin.without_fairscale or "Stock torch can load it as it is."
    if checkpoint.origin.container.is_chunked:
        advice = "torch.distributed.checkpoint loads it as it is, and torch.load does not."
    return f"{advice} For another format: {command}"
