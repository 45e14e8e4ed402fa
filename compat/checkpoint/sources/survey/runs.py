"""Every checkpoint under a source, each with its name."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from compat.checkpoint.errors import CheckpointError, listing
from compat.checkpoint.options import Reading
from compat.checkpoint.sources.save import Save
from compat.checkpoint.sources.saved.opened_files import OpenedFiles
from compat.checkpoint.sources.survey import filenames, naming
from compat.checkpoint.sources.survey.choice import weights_are_missing
from compat.checkpoint.sources.survey.drafts import Sorted, sort_files
from compat.checkpoint.sources.survey.file_sets import FileSet, split_into_sets
from compat.checkpoint.sources.survey.listing import GLOB_SIGN, cannot_be_listed, list_files
from compat.checkpoint.sources.survey.saves import completed
from compat.checkpoint.sources.survey.series import Holds
from compat.checkpoint.sources.survey.weight_sets import Draft
from compat.checkpoint.stores import Location
from compat.checkpoint.stores.tar import through_archive

_KEPT_OPEN = 8  # files; a run may have a million


@dataclass
class Run:
    saves: dict[str, Save]  # by their names, in the order of the numbers in those
    ignored: list[Location]  # the files that are in none of them
    notices: list[str] = field(default_factory=list)


def survey_run(sources: list[Location], reading: Reading, is_output: Callable[[Location], bool] | None = None) -> Run:
    """`reading.model` is a `PlainModel` or None. `is_output` tells the files that an earlier conversion wrote."""
    listed = list_files(sources, is_whole_run=True)
    listed = listed if is_output is None else listed.without(is_output)
    found = sort_files(listed, reading, OpenedFiles(most_kept=_KEPT_OPEN))
    drafts = [draft for draft in found.drafts if Holds.DOUBT not in draft.series.holds]
    saves = dict(
        zip((_namesake(draft, found) for draft in drafts), _spelled(completed(found, drafts), found), strict=True)
    )
    for draft in found.drafts:
        if Holds.DOUBT in draft.series.holds:
            saves[draft.weights] = Save(
                source=draft.weights.paths[0], weights=draft.weights.frozen(), refusal=draft.series.error
            )
    claimed = {folder for save in saves.values() for folder in save.unlisted}
    for folder in listed.unlisted:
        if folder not in claimed:
            saves[FileSet([filenames.parse_name(folder)])] = Save(source=folder, refusal=cannot_be_listed(folder))
    without_weights, left_out = _unclaimed_optimizers(found, list(saves.values()))
    for files in without_weights:
        saves[files] = Save(source=files.paths[0], weights=files.frozen(), refusal=weights_are_missing(files.paths[0]))
    named = dict(zip(naming.names_of(list(saves), root_of(sources)), saves.values(), strict=True))
    used = {path for save in saves.values() for path in save.paths}
    run = Run(
        {name: named[name] for name in sorted(named, key=_by_numbers)},
        [path for path in (*listed.named, *listed.searched) if path not in used],
    )
    if left_out and not reading.weights_only:
        run.notices.append(
            f"The names do not say which checkpoint the optimizer state in {listing(left_out)} belongs to, so it is "
            "left out. To convert it, name that file and the weights as two sources, without --all."
        )
    return run


def _namesake(draft: Draft, found: Sorted) -> FileSet:
    """The files after whose path a save is named."""
    known = found.trainers.get(draft)
    if known is not None and known.layout.cuts_rows and known.folder != draft.weights.paths[0].parent:
        return FileSet([filenames.parse_name(known.folder)])
    return draft.experts or draft.weights


def _unclaimed_optimizers(found: Sorted, saves: list[Save]) -> tuple[list[FileSet], list[Location]]:
    """Optimizer state that no save took: the sets whose weights must have been lost, and all other files."""
    used = {path for save in saves for path in save.paths}
    holding = [series for series in found.others if Holds.OPTIMIZER in series.holds]
    usual = {name.template for series in holding for name in series.names if name.path in used}
    without_weights, left_out = [], []
    for series in holding:
        names = [name for name in series.names if name.path in found.sampler.wanted and name.path not in used]
        if names and names[0].template in usual:
            without_weights += split_into_sets(names)
        else:
            left_out += [name.path for name in names]
    return without_weights, left_out


def _spelled(saves: list[Save], found: Sorted) -> list[Save]:
    """A save is spelled as its folder if it is alone there and all of it was searched, and else as its first file."""
    searched = set(found.sampler.listing.searched)
    saves_below = Counter(above for save in saves for above in save.source.parent.upwards())
    spelled = []
    for save in saves:
        paths = save.paths
        folder = next((above for above in save.source.parent.upwards() if all(p.is_within(above) for p in paths)), None)
        is_alone = folder is not None and saves_below[folder] == 1 and searched.issuperset(paths)
        spelled.append(replace(save, source=folder) if folder is not None and is_alone else save)
    return spelled


def root_of(sources: list[Location]) -> Location | None:
    """The folder around all that the sources can match, now or later. None if they are in several stores."""
    folders = [_fixed_folder(source).absolute() for source in sources]
    if any(folder.store != folders[0].store for folder in folders):
        return None
    return next((above for above in folders[0].upwards() if all(folder.is_within(above) for folder in folders)), None)


def _fixed_folder(source: Location) -> Location:
    with contextlib.suppress(CheckpointError):  # it is refused when it is searched
        source = through_archive(source)
    if source.exists():
        return source if source.is_folder() else source.parent
    return next(folder for folder in source.upwards() if not GLOB_SIGN.search(str(folder.path)))


def _by_numbers(name: str) -> list[object]:
    """step_20 comes before step_100."""
    pieces = re.split("([0-9]+)", name)
    return [[int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], name]
