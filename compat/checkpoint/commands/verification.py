"""`verify`: compare a source with an output, tensor by tensor."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from compat.checkpoint import keywords
from compat.checkpoint.commands.differences import comparable, differences
from compat.checkpoint.commands.reports import Verdict, summarise
from compat.checkpoint.containers.objects import tensors_in
from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.errors import AmbiguousError, CheckpointError, MismatchError, blaming, owning_up, printable
from compat.checkpoint.integrity import check_storages, source_storages
from compat.checkpoint.models import new_parts
from compat.checkpoint.models.config import Entries, Given, entries_of
from compat.checkpoint.options import Reading
from compat.checkpoint.outputs.formats import FORMATS, format_of
from compat.checkpoint.outputs.judge import model_of
from compat.checkpoint.progress import progress_bar
from compat.checkpoint.sources.discovery.search import Source, source_paths
from compat.checkpoint.sources.reader import OpenSource, read
from compat.checkpoint.stores import Location, StorageOptions, locate


def verify(
    source: Source,
    dest: str | os.PathLike[str],
    *,
    config: Given | None = None,
    progress: bool = True,
    storage_options: StorageOptions = None,
    **reading_options: Any,
) -> Verdict:
    """Compare `dest` with what converting `source` gives, to the bit. Pass that run's reading options and config."""
    with keywords.in_refusals():
        sources, destination = source_paths(source, storage_options), locate(dest, storage_options)
        return compare(sources, destination, Reading(**reading_options), progress, config).with_keywords()


def compare(
    source: Source,
    destination: Location,
    reading: Reading,
    progress: bool = True,
    config: Given | Sequence[Given] | None = None,
) -> Verdict:
    sources, entries = source_paths(source), entries_of(config)
    opened = [format.opened_in(destination) for format in FORMATS.values()] if destination.is_folder() else []
    verdicts = []
    for files in list(filter(None, opened)) or [[destination]]:  # --overwrite keeps an output of another format
        verdicts.append(_compare_files(sources, destination, files, reading, progress, entries))
    return min(verdicts, key=lambda verdict: len(verdict.differences))


def _compare_files(
    sources: list[Location],
    destination: Location,
    files: list[Location],
    reading: Reading,
    progress: bool,
    entries: Entries,
) -> Verdict:
    output = _read_output(sources, destination, files, reading)
    format = format_of(destination, output.origin)
    is_bare = format.is_bare(output.origin)
    wanted = replace(reading, weights_only=reading.weights_only or format.holds_only_weights or is_bare)
    with progress_bar("reading", None, progress, unit=" files") as advance:
        checkpoint = read(sources, wanted, exclude=destination, advance=advance)
    with blaming(checkpoint.origin.files[0]), owning_up():
        checkpoint.findings.run_checks()
        if is_bare:
            checkpoint.findings.notice("The output is bare, so only the weights are compared.")
        content, found = format.expected(replace(checkpoint, extra={}) if is_bare else checkpoint, output, entries)
        expected, actual = _trees(content, output, wanted)
    with progress_bar("comparing", sum(tensor.nbytes for tensor in tensors_in(expected)), progress) as advance:
        found = [*found, *(text for key in expected for text in differences(expected[key], actual[key], key, advance))]
    if output.origin.parts > 1:  # their merge has only the first part's copy of what all of them hold
        output.findings.run_checks()
        found += [f"{name} differs between the parts" for name in sorted(output.findings.unequal_copies)]
    storages = source_storages(checkpoint, unused_too=not reading.weights_only)
    check_storages(storages + source_storages(output, unused_too=True), progress)
    return Verdict(**summarise(checkpoint), destination=str(destination), differences=list(map(printable, found)))


def _read_output(sources: list[Location], destination: Location, files: list[Location], reading: Reading) -> Checkpoint:
    """An output of --keep-layout has the source's envelope, and may need its keys. Its parts may need its plan."""
    output = OpenSource(files, alone=True)
    model = None if reading.changes_names else reading.model
    with_keys = replace(reading.with_all_names(), model=model, dtype=None)
    try:
        with contextlib.suppress(AmbiguousError):
            return output.read(Reading())
        return output.read(with_keys)
    except (AmbiguousError, MismatchError):
        with contextlib.suppress(CheckpointError):
            source = read(sources, reading, exclude=destination)
            plan = new_parts.as_plan(source.origin.splits)
            return output.read(replace(with_keys, model=model_of(source), tensor_parallel=plan or None))
        raise


def _trees(source: Checkpoint, output: Checkpoint, reading: Reading) -> tuple[dict[str, Any], dict[str, Any]]:
    """What the output should hold, and what it holds."""
    expected: dict[str, Any] = {"model": source.state_dict(), "extra": source.extra}
    actual: dict[str, Any] = {"model": output.state_dict(), "extra": output.extra}
    if source.optimizer is not None and output.optimizer is not None:
        expected["optimizer"], actual["optimizer"] = comparable(source.optimizer, output.optimizer)
    elif not reading.weights_only:
        expected["optimizer"], actual["optimizer"] = ("there" if c.optimizer else "absent" for c in (source, output))
    return expected, actual
