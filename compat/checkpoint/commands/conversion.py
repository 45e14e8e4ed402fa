"""`convert`: read, plan, write, check, and only then commit."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from compat.checkpoint.commands.reports import Report, summarise
from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.errors import blaming
from compat.checkpoint.integrity import check_storages, source_storages
from compat.checkpoint.options import Reading
from compat.checkpoint.outputs import staging, writer
from compat.checkpoint.outputs.formats import Output
from compat.checkpoint.outputs.plan import OutputPlan
from compat.checkpoint.outputs.readback import require_as_planned
from compat.checkpoint.progress import progress_bar
from compat.checkpoint.sources.discovery.search import Source, source_paths
from compat.checkpoint.sources.reader import read
from compat.checkpoint.tensors.storage import Storage


def convert(
    source: Source,
    dest: str | os.PathLike[str],
    *,
    format: str | None = None,
    keep_layout: bool = False,
    max_shard_size: int | str | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **reading_options: Any,
) -> Report:
    """Convert a checkpoint, as `python -m compat.migrate convert` does.

    `source` is a folder, a glob, a file or a list of these. The reading options are `model`, `key`, `optimizer_key`,
    `weights_only`, `dtype`, `tensor_parallel` and `keep_experts`. A refusal raises a `CheckpointError`, and leaves
    `dest` as it was.
    """
    destination, sources, reading = Path(dest), source_paths(source), Reading(**reading_options)
    output = Output.choose(destination, format, max_shard_size, keep_layout)
    staging.require_apart(destination, sources)
    with staging.Stage(destination, overwrite) as stage:
        checkpoint, plan = prepare(sources, destination, reading, output, progress)
        write(plan, stage, source_storages(checkpoint, unused_too=not reading.weights_only), progress)
    return Report(**summarise(checkpoint), destination=str(destination), format=output.format, bytes_written=plan.size)


def prepare(
    sources: list[Path], destination: Path, reading: Reading, output: Output, progress: bool, run_checks: bool = True
) -> tuple[Checkpoint, OutputPlan]:
    """All that can be refused before the first write. Ranks that divide the checks run them afterwards."""
    if output.format == "safetensors":
        reading = replace(reading, weights_only=True)
    with progress_bar("reading", None, progress, unit=" files") as advance:
        exclude = None if staging.may_be_a_source(destination) else destination
        checkpoint = read(sources, reading, exclude=exclude, advance=advance)
    staging.require_apart(destination, [*checkpoint.origin.files, *checkpoint.origin.ignored])
    with blaming(checkpoint.origin.files[0]):
        plan = output.plan(checkpoint)
        if run_checks:
            checkpoint.findings.run_checks()
    return checkpoint, plan


def write(plan: OutputPlan, stage: staging.Stage, sources: list[Storage], progress: bool) -> None:
    """`sources` are checked before the commit. Most are read in full on the way, and cost nothing more."""
    total = sum(extent.tensor.nbytes for planned in plan.files for extent in planned.extents)
    with staging.reporting(stage.destination):
        stage.require_room(plan.size)
        writer.create_files(plan, stage.folder)
        with progress_bar("converting", total, progress) as advance:
            written = writer.write_blocks(plan, stage.folder, writer.blocks_of(plan), advance)
        check_storages(sources, progress)
        finish(plan, stage, written)


def finish(plan: OutputPlan, stage: staging.Stage, written: dict[writer.Block, int]) -> None:
    checksums = writer.extent_checksums(plan, written)
    writer.write_frames(plan, stage.folder, checksums)
    require_as_planned(plan, stage.folder, checksums)
    writer.sync_files(plan, stage.folder)
    stage.commit(None if plan.is_folder else plan.entry)
