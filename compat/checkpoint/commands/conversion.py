"""`convert`: read, plan, write, check, and only then commit."""

import functools
import itertools
import os
from dataclasses import replace
from typing import Any

from compat.checkpoint.commands.reports import Report, summarise
from compat.checkpoint.containers.objects import Foreign, descendants
from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.contents.integrity import require_listed_md5, source_storages
from compat.checkpoint.errors import MismatchError, blaming, listing, owning_up
from compat.checkpoint.models.config import Given, entries_of
from compat.checkpoint.options import Reading, Writing
from compat.checkpoint.outputs.destination import may_be_a_source, require_apart
from compat.checkpoint.outputs.formats import Output
from compat.checkpoint.outputs.plan import OutputPlan
from compat.checkpoint.plumbing.progress import progress_bar
from compat.checkpoint.ranks import checks
from compat.checkpoint.ranks.team import Team
from compat.checkpoint.ranks.writing import shared_stage, write_plan
from compat.checkpoint.sources.named import Located, Source, located
from compat.checkpoint.sources.reader import OpenSource
from compat.checkpoint.stores import StorageOptions, locate
from compat.checkpoint.tensors.storage import Storage


def convert(
    source: Source,
    dest: str | os.PathLike[str],
    *,
    format: str | None = None,
    keep_layout: bool = False,
    max_shard_size: int | str | None = None,
    bare: bool = False,
    parts: int | None = None,
    config: Given | None = None,
    overwrite: bool = False,
    progress: bool = True,
    storage_options: StorageOptions = None,
    **reading_options: Any,
) -> Report:
    """Convert a checkpoint, as `python -m compat.migrate convert` does.

    `source` is a folder, a glob, a file or a list of these. The reading options are `model`, `key`, `optimizer_key`,
    `weights_only`, `dtype`, `tensor_parallel`, `keep_experts`, `base`, `partial`, `checklist`, `include`, `exclude` and
    `rename`. `config` is a dict or a path. A refusal raises a `CheckpointError`, and leaves `dest` as it was. `source`
    and `dest` may be URLs, whose fsspec driver gets `storage_options`.
    """
    writing = Writing(
        format=format,
        keep_layout=keep_layout,
        max_shard_size=max_shard_size,
        bare=bare,
        parts=parts,
        config=entries_of(config, storage_options),
        overwrite=overwrite,
    )
    sources, output = located(source, storage_options), Output.choose(locate(dest, storage_options), writing)
    return convert_on(Team(), sources, Reading(**reading_options), output, progress)


def convert_on(team: Team, source: Source, reading: Reading, output: Output, progress: bool = True) -> Report:
    """Convert on the ranks of a team, which share a file system. The output does not depend on their number."""
    sources, destination = located(source), output.destination
    team.run(lambda: require_apart(destination, sources.paths))
    with shared_stage(output, team) as stage:
        checkpoint, plan = team.run(lambda: prepare(sources, reading, output, progress and team.is_first))
        storages = functools.cache(lambda: source_storages(checkpoint, unused_too=not reading.weights_only))
        with owning_up():
            if team.size > 1 or not checkpoint.origin.container.is_chunked:  # a chunk's header is read with its data
                team.run(storages)
            if team.size > 1:
                _require_same_work(checkpoint, plan, storages(), team)
            team.run(lambda: require_listed_md5(checkpoint.origin, progress and team.is_first, team.index, team.size))
            notices = team.gather(lambda: checks.run_share_of_checks(checkpoint, team.index, team.size))
            write_plan(output, plan, stage, team, storages, progress)
        for notice in itertools.chain(*notices, stage.notices):
            checkpoint.findings.notice(notice)
    return Report(
        **summarise(checkpoint),
        destination=str(destination),
        format=output.format.name,
        bare=output.writing.bare,
        bytes_written=plan.size,
        verified=checkpoint.findings.is_checked,
    )


def prepare(sources: Located, reading: Reading, output: Output, progress: bool) -> tuple[Checkpoint, OutputPlan]:
    """Read the structure and plan the output. Of the values, it reads only what decides the plan, such as a tie."""
    destination = output.destination
    if output.holds_only_weights:
        reading = replace(reading, weights_only=True)
    with progress_bar("reading", None, progress, unit=" files") as advance:
        exclude = None if may_be_a_source(destination) else destination
        is_replaced = output.writing.overwrite and destination.exists()
        checkpoint = OpenSource(sources, exclude=exclude, is_replaced=is_replaced, advance=advance).read(reading)
    origin = checkpoint.origin
    require_apart(destination, [*origin.files, *origin.members, *origin.ignored])
    if not output.writing.keep_layout and not output.format.holds_only_weights:
        _notice_retyped_state(checkpoint)
    with blaming(origin.files[0]), owning_up():
        output.require_fit_for_its_name(checkpoint)
        return checkpoint, output.plan(checkpoint)


def _notice_retyped_state(checkpoint: Checkpoint) -> None:
    saved = checkpoint.origin.module_state.items()
    if names := [name for name, state in saved if any(isinstance(value, Foreign) for value in descendants(state))]:
        checkpoint.findings.notice(
            f"Objects in {listing(names, None)} are now plain data, such as a list for a deque. compat's load gives "
            "them the types that the module's present state has, and load_state_dict does not."
        )


def _require_same_work(checkpoint: Checkpoint, plan: OutputPlan, storages: list[Storage], team: Team) -> None:
    """Refuse ranks that see different files, since each of them writes a part of one output."""

    def digest() -> str:
        files = [(file.name, file.size, file.extents) for file in plan.files]
        return checks.digest((files, [(str(storage.file.path), storage.nbytes, storage.crc) for storage in storages]))

    if not checks.reads_same_files(checkpoint, team) or len(set(team.gather(digest))) > 1:
        advice = "Put the source on a file system that all ranks share, at one path."
        raise MismatchError("is not the same on every rank", file=checkpoint.origin.files[0], advice=advice)
