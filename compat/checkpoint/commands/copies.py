"""Compare a source with something that `convert` did not write: a copy of it, or the same checkpoint from elsewhere."""

import contextlib
import os
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from compat.checkpoint.commands.differences import comparable, differences
from compat.checkpoint.containers.objects import tensors_in
from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import AmbiguousError, CheckpointError, MismatchError
from compat.checkpoint.models import config_files, new_parts
from compat.checkpoint.options import Reading
from compat.checkpoint.outputs.side_files import file_differences
from compat.checkpoint.plumbing.progress import progress_bar
from compat.checkpoint.policy import assumptions
from compat.checkpoint.sources.reader import OpenSource
from compat.checkpoint.stores import Location
from compat.checkpoint.tensors.compare import AnyNan
from compat.checkpoint.tensors.storage import BLOCK_BYTES, SourceFile
from compat.checkpoint.transforms import steps


def has_more_of_the_source(source: Checkpoint, folder: Location, weights_names: Collection[str]) -> bool:
    """Whether a folder has weights under the source's file names, and some of its other files, as only a copy has."""
    read_names = {file.name for file in source.origin.files}
    unread_names = {file.name for file in source.origin.ignored if assumptions.OPTIMIZER_FILE.search(file.name)}
    other_names = (read_names | unread_names).difference(weights_names)
    return not read_names.isdisjoint(weights_names) and not other_names.isdisjoint(folder.names())


def is_exact_copy(source: Checkpoint, reading: Reading, destination: Location) -> bool:
    """Whether the destination has the source's files byte for byte, and no option asks for anything else."""
    if reading.changes_names or reading.dtype is not None or reading.base:
        return False
    files = [file.absolute() for file in (*source.origin.files, *source.origin.members)]
    if len(files) == 1 and destination.is_file():
        return _have_same_bytes(files[0], destination)
    root = Location(files[0].store, type(files[0].path)(os.path.commonpath([file.parent.path for file in files])))
    folder = destination if destination.is_folder() else destination.parent
    pairs = [(file, folder / file.path.relative_to(root.path).as_posix()) for file in files]
    if destination.is_file() and not any(copy.absolute() == destination.absolute() for _, copy in pairs):
        return False
    beside = [(root / name, folder / name) for name in config_files.USUAL_NAMES]
    pairs = [pair for pair in beside if pair[0].exists() or pair[1].exists()] + pairs
    return all(_have_same_bytes(*pair) for pair in pairs)


def _have_same_bytes(first: Location, second: Location) -> bool:
    if not first.is_file() or not second.is_file() or first.status().size != second.status().size:
        return False
    files = SourceFile(first), SourceFile(second)
    for start in range(0, files[0].size, BLOCK_BYTES):
        count = min(BLOCK_BYTES, files[0].size - start)
        if files[0].read(start, count) != files[1].read(start, count):
            return False
    return True


def read_other(source: Checkpoint, reading: Reading, destination: Location) -> Checkpoint:
    """The checkpoint at a destination. In the source's envelope it may need the same keys, and in parts its plan."""
    files = OpenSource([destination])
    with_keys = replace(
        reading.with_all_names(), model=None if reading.changes_names else reading.model, dtype=None, base=None
    )
    try:
        with contextlib.suppress(CheckpointError):
            return files.read(with_keys)
        return files.read(
            Reading(weights_only=reading.weights_only, partial=reading.partial, checklist=reading.checklist)
        )
    except (AmbiguousError, MismatchError):
        with contextlib.suppress(CheckpointError):
            plan = new_parts.as_plan(source.origin.splits)
            return files.read(
                replace(with_keys, model=replace(source, ties={}).as_model(), tensor_parallel=plan or None)
            )
        raise


def checkpoint_differences(source: Checkpoint, other: Checkpoint, reading: Reading, progress: bool) -> list[str]:
    """Where the weights, the optimizer state, `extra` and the side files of two checkpoints differ."""
    other.findings.run_checks()
    expected, actual = _trees(steps.as_tensors(source), steps.as_tensors(other), reading)
    texts: list[str] = []
    with progress_bar("comparing", sum(tensor.nbytes for tensor in tensors_in(expected)), progress) as advance:
        for key in expected:
            texts += differences(expected[key], actual[key], key, advance, AnyNan() if reading.dtype else None)
    unequal = other.findings.unequal_copies - source.findings.unequal_copies  # only the first copy has been compared
    texts += [f"{name} differs between the parts or ranks" for name in sorted(unequal)]
    return [*texts, *_side_file_differences(source, other)]


def _trees(source: Checkpoint, other: Checkpoint, reading: Reading) -> tuple[dict[str, Any], dict[str, Any]]:
    expected: dict[str, Any] = {"model": source.state_dict(), "extra": source.extra, "ranks": source.rank_extras}
    actual: dict[str, Any] = {"model": other.state_dict(), "extra": other.extra, "ranks": other.rank_extras}
    if source.optimizer is not None and other.optimizer is not None:
        expected["optimizer"], actual["optimizer"] = comparable(source.optimizer, other.optimizer)
    elif not reading.weights_only:
        expected["optimizer"] = "there" if source.optimizer else "absent"
        actual["optimizer"] = "there" if other.optimizer else "absent"
    return expected, actual


def _side_file_differences(source: Checkpoint, other: Checkpoint) -> Iterator[str]:
    """A copy of several files needs the config and the tokenizer too. Any other checkpoint may do without them."""
    is_copy = len(source.origin.files) > 1 and source.origin.files[0].name == other.origin.files[0].name
    for name in config_files.USUAL_NAMES:
        expected, actual = source.origin.side_files.get(name), other.origin.side_files.get(name)
        if expected is not None and actual is not None:
            yield from file_differences(name, config_files.read_bytes(expected), config_files.read_bytes(actual))
        elif expected is not None and is_copy:
            yield f"{name} is missing"
