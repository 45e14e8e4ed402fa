"""What each series of a run's files holds, and which of its files are of one save. Few of them are opened."""

import enum
import re
from collections import defaultdict
from dataclasses import dataclass

from compat.checkpoint import assumptions
from compat.checkpoint.contents import Findings
from compat.checkpoint.errors import CheckpointError, owning_up
from compat.checkpoint.options import Reading
from compat.checkpoint.sources.discovery import filenames
from compat.checkpoint.sources.discovery.catalog import Catalog, Series, may_matter
from compat.checkpoint.sources.discovery.filenames import FileSet, Name, Role
from compat.checkpoint.sources.discovery.search import Found
from compat.checkpoint.sources.discovery.siblings import Siblings
from compat.checkpoint.sources.saved import keys
from compat.checkpoint.sources.saved.envelope import Envelope, explain_absence
from compat.checkpoint.sources.saved.opened_files import OpenedFiles
from compat.checkpoint.stores import Location

_TRIES = 3


class Holds(enum.Enum):
    MODEL = enum.auto()
    TENSORS = enum.auto()  # a dict of them, which may be anything
    LIST_OF_SHARDS = enum.auto()
    OPTIMIZER = enum.auto()
    LAYOUT = enum.auto()
    SIDE_STATE = enum.auto()  # of a scheduler or a scaler
    UNREADABLE = enum.auto()  # and by its name it may be a checkpoint
    OTHER = enum.auto()


@dataclass
class Surveyed:
    """Files whose names differ only in numbers."""

    names: list[Name]
    holds: Holds
    sets: list[FileSet]
    has_key: bool = False  # the one of `--key`


def survey(names: list[Name], reading: Reading) -> Surveyed:
    """`reading.model` is a `PlainModel` or None."""
    series = _sampled(names)
    holds = _held_by(series)
    if series.sample is None or holds not in (Holds.MODEL, Holds.TENSORS):
        return Surveyed(names, holds, series.sets())
    has_key = reading.key is not None and bool(keys.matching(reading.key, series.sample.weights))
    sets = [found for own in _by_folder(names) for found in _weight_sets(Series(own, series.sample), reading)]
    return Surveyed(names, holds, sets, has_key)


def listed_shards(index: Location) -> list[Location]:
    """The files that a file stands for, if it only lists them."""
    try:
        return _listed_in(_opened(index))
    except CheckpointError:
        return []


def _listed_in(envelope: Envelope) -> list[Location]:
    if envelope.framework is None or envelope.weights:
        return []
    return envelope.framework.listed_files(envelope.tree, envelope.path)


def _opened(path: Location) -> Envelope:
    with owning_up():
        return OpenedFiles().open(path)


def _sampled(names: list[Name]) -> Series:
    """One save may be damaged, or unlike the rest, so the search for a model goes on through the others."""
    series = Series(names)
    sets = series.sets()
    candidates = [found.names[0] for found in (*sets[-1:], *sets[:-1])] + sets[0].names[1:_TRIES]
    file = names[0].path.name
    is_promising = assumptions.CHECKPOINT_SUFFIX.search(file) or assumptions.CHECKPOINT_WORD.search(file)
    for count, name in enumerate(candidates, 1):
        try:
            sample = _opened(name.path)
        except CheckpointError as error:
            series.error = series.error or error
        else:
            series.sample = sample if series.sample is None or _has_model(sample) else series.sample
        if _has_model(series.sample) or (count >= _TRIES and (series.sample is not None or not is_promising)):
            break
    return series


def _has_model(envelope: Envelope | None) -> bool:
    return envelope is not None and any(weights.is_certain for weights in envelope.weights.values())


def _held_by(series: Series) -> Holds:
    sample, path = series.sample, series.names[0].path
    if sample is None:
        return _held_by_name(path, series.error)
    if _has_model(sample) or explain_absence(sample):
        return Holds.MODEL
    if sample.optimizers:
        return Holds.OPTIMIZER
    if assumptions.SIDE_FILE.match(path.name):
        return Holds.SIDE_STATE
    if sample.weights:
        return Holds.TENSORS
    if sample.layouts:
        return Holds.LAYOUT
    return Holds.LIST_OF_SHARDS if listed_shards(sample.path) else Holds.OTHER


def _held_by_name(path: Location, error: CheckpointError | None) -> Holds:
    if error is None or not may_matter(path, error, is_named=True):
        return Holds.OTHER
    if assumptions.METADATA_FILE.search(path.name):
        return Holds.LAYOUT
    if assumptions.SIDE_FILE.match(path.name):
        return Holds.SIDE_STATE
    return Holds.UNREADABLE


def _by_folder(names: list[Name]) -> list[list[Name]]:
    """Where the files of a folder count from 0, a bare number in the folder's name is no rank."""
    if filenames.labelled(names, Role.RANK) is not None:
        return [names]
    first = names[0]
    in_folders = len(first.numbers) - len(re.findall("[0-9]+", first.path.name))
    counting = [p for p in range(in_folders, len(first.roles)) if first.roles[p] in (Role.UNLABELLED, Role.PART)]
    of_the_save = [p for p in range(in_folders) if first.roles[p] in (Role.UNLABELLED, Role.STEP)]
    groups = defaultdict(list)
    for name in names:
        groups[tuple(name.numbers[p] for p in of_the_save)].append(name)
    counts = any({name.numbers[p] for name in group} >= {0, 1} for group in groups.values() for p in counting)
    return list(groups.values()) if counts else [names]


def _weight_sets(series: Series, reading: Reading) -> list[FileSet]:
    catalog = _catalog(series.names, reading)
    try:
        sets = catalog.weight_sets(series, catalog.are_parts(series.sample, reading.tensor_parallel is not None))
    except CheckpointError:
        return [FileSet(series.names)]  # they are refused together when they are read
    if series.sample is not None and catalog.is_shard(series.sample):
        return sets
    return [own for found in sets for own in _separated(found, series.sample, reading)]


def _separated(found: FileSet, sample: Envelope | None, reading: Reading) -> list[FileSet]:
    """A catalog keeps what it opens, so each set has its own."""
    try:
        return Siblings(_catalog(found.names, reading), reading, Findings()).separated(found, stand_in=sample)
    except CheckpointError:
        return [found]


def _catalog(names: list[Name], reading: Reading) -> Catalog:
    """A catalog that wants these files, and has opened none of them."""
    catalog = Catalog(Found([], [], []), reading.model, OpenedFiles())
    catalog.wanted = {name.path for name in names}
    return catalog
