"""`convert` on several ranks that share a file system. Each writes a consecutive part of the same plan."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
from zlib_ng.zlib_ng import crc32

from compat.checkpoint.commands import conversion
from compat.checkpoint.commands.reports import Report, summarise
from compat.checkpoint.errors import CheckpointError, DestinationError, MismatchError
from compat.checkpoint.integrity import check_storages, source_storages
from compat.checkpoint.options import Reading
from compat.checkpoint.outputs import staging, writer
from compat.checkpoint.outputs.formats import Output
from compat.checkpoint.outputs.plan import OutputPlan
from compat.checkpoint.progress import progress_bar
from compat.checkpoint.ranks import checks
from compat.checkpoint.ranks.shared_stage import shared_stage
from compat.checkpoint.ranks.team import Team, share
from compat.checkpoint.sources.discovery.search import Source, source_paths
from compat.checkpoint.tensors.storage import SourceFile, Storage

_TIME_TO_JOIN = timedelta(minutes=5)
_TIME_TO_WAIT = timedelta(days=1)  # for a rank with a slower disk; torchrun itself notices one that dies


@contextlib.contextmanager
def torchrun_team(command: Sequence[str]) -> Iterator[Team]:
    """All workers, of which only the first then prints. Workers with different commands each work alone."""
    try:
        with _stdout_closed():  # some releases of gloo print a line for each connection, which would spoil `--json`
            dist.init_process_group("gloo", timeout=_TIME_TO_JOIN)
            team = Team([dist.new_group(timeout=_TIME_TO_WAIT)])
    except RuntimeError as error:
        cause = f"cannot reach torchrun's other ranks ({str(error)[:200]})"
        raise CheckpointError(cause, advice="Run the command on every rank, or without torchrun.") from error
    with contextlib.ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        if len(set(team.gather(lambda: tuple(command)))) > 1:
            team = Team()
        if not team.is_first:
            nowhere = stack.enter_context(open(os.devnull, "w", encoding="utf-8"))
            stack.enter_context(contextlib.redirect_stdout(nowhere))
            stack.enter_context(contextlib.redirect_stderr(nowhere))
        yield team
        with contextlib.suppress(CheckpointError):
            team.run(sys.stderr.flush)  # torchrun ends all ranks when one fails, so they wait for the message


@contextlib.contextmanager
def _stdout_closed() -> Iterator[None]:
    """Also to C++ code, which `redirect_stdout` does not reach."""
    with open(os.dup(1), "wb") as real, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(real.fileno(), 1)


def convert_together(
    team: Team,
    source: Source,
    dest: str | os.PathLike[str],
    *,
    format: str | None = None,
    keep_layout: bool = False,
    max_shard_size: int | str | None = None,
    overwrite: bool = False,
    **reading_options: Any,
) -> Report:
    destination, sources, reading = Path(dest), source_paths(source), Reading(**reading_options)
    output = Output.choose(destination, format, max_shard_size, keep_layout)
    team.run(lambda: staging.require_apart(destination, sources))
    with shared_stage(destination, overwrite, team) as stage:
        checkpoint, plan = team.run(
            lambda: conversion.prepare(sources, destination, reading, output, team.is_first, run_checks=False)
        )
        storages = team.run(lambda: source_storages(checkpoint, unused_too=not reading.weights_only))
        if not checks.reads_same_files(checkpoint, team) or len(set(team.gather(lambda: _layout(plan, storages)))) > 1:
            advice = "Put the source on a file system that all ranks share, at one path."
            raise MismatchError("is not the same on every rank", file=sources[0], advice=advice)
        for notices in team.gather(lambda: checks.run_share_of_checks(checkpoint, team.index, team.size)):
            for notice in notices:
                checkpoint.findings.notice(notice)
        written = _write(plan, stage, team)
        _check_sources(storages, team)
        team.on_first(staging.reporting(destination)(lambda: conversion.finish(plan, stage, written)))
    return Report(**summarise(checkpoint), destination=str(destination), format=output.format, bytes_written=plan.size)


def _layout(plan: OutputPlan, storages: list[Storage]) -> str:
    files = [(file.name, file.size, file.extents) for file in plan.files]
    return checks.digest((files, [(storage.file.path, storage.nbytes, storage.crc) for storage in storages]))


def _write(plan: OutputPlan, stage: staging.Stage, team: Team) -> dict[writer.Block, int]:
    blocks = sorted(writer.blocks_of(plan), key=lambda block: _place(plan, block))
    own = share(blocks, lambda block: _place(plan, block)[2], team.index, team.size)

    @staging.reporting(stage.destination)
    def create() -> None:
        stage.require_room(plan.size)
        writer.create_files(plan, stage.folder)

    @staging.reporting(stage.destination)
    def write() -> dict[writer.Block, int]:
        with progress_bar("converting", sum(_place(plan, block)[2] for block in own), team.is_first) as advance:
            checksums = writer.write_blocks(plan, stage.folder, own, advance)
        writer.sync_files(plan, stage.folder)
        return checksums

    @staging.reporting(stage.destination)
    def read_again() -> None:
        """A network file system may write whole pages, and so undo what another machine wrote beside."""
        files = [SourceFile(stage.folder / planned.name) for planned in plan.files]
        for block in own:
            file, offset, nbytes = _place(plan, block)
            if crc32(files[file].read(offset, nbytes)) != written[block]:
                advice = "Convert on one machine: this file system does not let several write one file."
                raise DestinationError("does not read back as it was written", advice=advice)

    team.on_first(create)
    written = {block: checksum for theirs in team.gather(write) for block, checksum in theirs.items()}
    if len(set(team.gather(socket.gethostname))) > 1:
        team.run(read_again)
    return written


def _place(plan: OutputPlan, block: writer.Block) -> tuple[int, int, int]:
    """The file, the offset and the number of bytes."""
    tensor, offset = plan.files[block.file].extents[block.extent]
    return block.file, offset + block.start * tensor.dtype.itemsize, block.numel * tensor.dtype.itemsize


def _check_sources(storages: list[Storage], team: Team) -> None:
    """A storage that one rank has read in full is done. The others are divided."""
    done = set().union(*team.gather(lambda: {position for position, own in enumerate(storages) if own.checked}))
    left = [storage for position, storage in enumerate(storages) if position not in done]
    for storage in storages:
        storage.checked = True
    for storage in share(left, lambda storage: storage.nbytes, team.index, team.size):
        storage.checked = False
    team.run(lambda: check_storages(storages, team.is_first))
