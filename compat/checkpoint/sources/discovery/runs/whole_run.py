"""Every checkpoint under a source."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from compat.checkpoint.contents import Findings
from compat.checkpoint.errors import CheckpointError, MissingError
from compat.checkpoint.options import Reading
from compat.checkpoint.sources.discovery import filenames
from compat.checkpoint.sources.discovery.filenames import FileSet
from compat.checkpoint.sources.discovery.runs import naming
from compat.checkpoint.sources.discovery.runs.grouping import saves_in
from compat.checkpoint.sources.discovery.runs.save import Save, folder_of, upwards
from compat.checkpoint.sources.discovery.search import GLOB_SIGN, Found, FoundSource, Picked, find_run_files
from compat.checkpoint.stores import Location
from compat.checkpoint.stores.store import by_store
from compat.checkpoint.stores.tar import through_archive


@dataclass
class WholeRun:
    sources: list[FoundSource]  # in the order of the numbers in their names
    ignored: list[Location]  # the files that are in none of them


def whole_run(
    sources: list[Location], reading: Reading, findings: Findings, is_output: Callable[[Location], bool] | None = None
) -> WholeRun:
    """`reading.model` is a `PlainModel` or None. `is_output` tells the files that an earlier conversion wrote."""
    root = root_of(sources)
    found, unlisted = find_run_files(sources, is_output or (lambda path: False))
    saves = saves_in(found, reading, findings)
    for store, _ in by_store(sources):
        store.changed_files([])  # it raises a failed request, which the search took for an unreadable file
    folders = [FileSet([filenames.parse_name(folder)]) for folder in unlisted]
    picks = [*_picks(saves, found), *(Picked([folder], None) for folder in unlisted)]
    names = naming.names_of([*(save.main for save in saves), *folders], root)
    used = {path for save in saves for path in (save.index, *save.paths)}
    ignored = [path for path in (*found.named, *found.searched) if path not in used]
    return WholeRun(sorted(map(_source, picks, names), key=_in_order), ignored)


def require_any(run: WholeRun, source: Location) -> None:
    if not run.sources:
        advice = "Name the folder that the training run saved into. Files that DEST matches are taken for outputs."
        raise MissingError("holds no checkpoint: no file has a model's state dict", file=source, advice=advice)


def root_of(sources: list[Location]) -> Location | None:
    """The folder around all that the sources can match, now or later. None if they are in several stores."""
    folders = [_fixed_folder(source).absolute() for source in sources]
    if any(folder.store != folders[0].store for folder in folders):
        return None
    return next((own for own in upwards(folders[0]) if all(folder.is_within(own) for folder in folders)), None)


def _fixed_folder(source: Location) -> Location:
    with contextlib.suppress(CheckpointError):  # it is refused when it is searched
        source = through_archive(source)
    if source.exists():
        return source if source.is_folder() else source.parent
    return next(folder for folder in upwards(source) if not GLOB_SIGN.search(str(folder.path)))


def _picks(saves: list[Save], found: Found) -> list[Picked]:
    """A save is spelled as its folder if it is alone there, and else as the first file of each kind."""
    saves_below = Counter(above for save in saves for above in upwards(folder_of(save.main)))
    searched, picks = set(found.searched), []
    for save in saves:
        folder = folder_of(save.main)
        is_alone = saves_below[folder] == 1 and save.index is None and searched.issuperset(save.paths)
        if is_alone and all(folder_of(other).is_within(folder) for other in save.others):
            paths = [next((own for own in upwards(save.paths[0].parent) if own.absolute() == folder), folder)]
        else:
            paths = [save.index or save.paths[0], *(other.paths[0] for other in save.others)]
        picks.append(Picked(paths, save.found))
    return picks


def _source(picked: Picked, name: str) -> FoundSource:
    source = FoundSource(picked[0])
    source.name, source.picked = name, picked
    return source


def _in_order(source: FoundSource) -> list[object]:
    """step_20 comes before step_100."""
    pieces = re.split("([0-9]+)", source.name)
    return [[int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], source.name]
