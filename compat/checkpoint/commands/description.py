"""`inspect`: what a checkpoint is, from its structure alone."""

import shlex
from dataclasses import replace
from typing import Any

from compat.checkpoint import models
from compat.checkpoint.commands.reports import Description, summarise
from compat.checkpoint.contents.checkpoint import Checkpoint, Findings
from compat.checkpoint.errors import CheckpointError, owning_up
from compat.checkpoint.models.config import GivenConfig
from compat.checkpoint.models.config_files import CONFIG
from compat.checkpoint.options import OPTIONS, Reading
from compat.checkpoint.outputs.transformers import export_of
from compat.checkpoint.plumbing.progress import progress_bar
from compat.checkpoint.sources.named import Source, located
from compat.checkpoint.sources.reader import read
from compat.checkpoint.stores import Location, StorageOptions


def inspect(
    source: Source, *, progress: bool = True, storage_options: StorageOptions = None, **reading_options: Any
) -> Description:
    """Describe a checkpoint. Raises the `CheckpointError` that `convert` would, unless only the values can show it."""
    return describe(located(source, storage_options), Reading(**reading_options), progress)


def describe(source: Source, reading: Reading, progress: bool = True) -> Description:
    """Do the work of `inspect`."""
    sources = located(source)
    with progress_bar("reading", None, progress, unit=" files") as advance:
        checkpoint = read(sources, reading, advance=advance)
    is_a_model = _would_run_in_transformers(checkpoint)
    if not is_a_model:
        models.notice_next_step(checkpoint)
    elif checkpoint.optimizer is not None:
        checkpoint.findings.notice("A folder for transformers has only the weights. To train on, convert to NAME.pt.")
    weights = {
        name: {"shape": list(tensor.shape), "dtype": tensor.dtype.name} for name, tensor in checkpoint.weights.items()
    }
    return Description(
        **summarise(checkpoint),
        needs_conversion=not checkpoint.origin.is_native,
        next_step=_next_step(checkpoint, sources.paths, reading, is_a_model),
        weights=weights,
    )


def _would_run_in_transformers(checkpoint: Checkpoint) -> bool:
    """Whether `--format transformers` would work, for a source that is no such folder yet."""
    origin = checkpoint.origin
    if origin.is_native and origin.container.holds_only_weights and CONFIG in origin.side_files:
        return False
    trial = replace(checkpoint, optimizer=None, findings=Findings(), origin=replace(origin, ignored=[]))
    try:
        with owning_up():
            export_of(trial, GivenConfig())
    except CheckpointError:
        return False
    return True


def _next_step(checkpoint: Checkpoint, sources: list[Location], reading: Reading, is_a_model: bool) -> str:
    """The command to run next, with the reading options that this one had."""
    paths = [f"./{source}" if str(source).startswith("-") else str(source) for source in sources]
    name = "converted.pt" if checkpoint.optimizer else "converted.safetensors"
    output = ["-o", "converted", *OPTIONS["format"].words("transformers")] if is_a_model else ["-o", name]
    command = shlex.join(["python", "-m", "compat.migrate", "convert", *paths, *reading.as_flags(), *output])
    if not checkpoint.origin.is_native:
        return command
    advice = checkpoint.origin.without_fairscale or "Stock torch can load it as it is."
    if checkpoint.origin.container.is_chunked:
        advice = "torch.distributed.checkpoint loads it as it is, and torch.load does not."
    return f"{advice} For {'a model that runs' if is_a_model else 'another format'}: {command}"
