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
from compat.checkpoint.sources.survey.drafts import SortedFiles, sort_files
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
    """The checkpoints of a training run."""

    saves: dict[str, Save]  # by their names, in the order of the numbers in those
    ignored: list[Location]  # the files that are in none of them
    notices: list[str] = field(default_factory=list)


def survey_run(sources: list[Location], reading: Reading, is_output: Callable[[Location], bool] | None = None) -> Run:
    """Find and name every checkpoint under the sources. One that cannot be read is a save with a refusal.

    `reading.model` is a `PlainModel` or None. `is_output` tells the files that an earlier conversion wrote.
    """
    listed = list_files(sources, is_whole_run=True)
    if is_output is not None:
        listed = listed.without(is_output)
    sorted_files = sort_files(listed, reading, OpenedFiles(most_kept=_KEPT_OPEN))
    saves = _saves_by_namesake(sorted_files)
    without_weights, left_out = _unclaimed_optimizers(sorted_files, list(saves.values()))
    for files in without_weights:
        saves[files] = Save(source=files.paths[0], weights=files.frozen(), refusal=weights_are_missing(files.paths[0]))
    by_name = dict(zip(naming.names_of(list(saves), root_of(sources)), saves.values(), strict=True))
    used = {path for save in saves.values() for path in save.paths}
    ignored = [path for path in (*listed.named, *listed.searched) if path not in used]
    run = Run({name: by_name[name] for name in sorted(by_name, key=_by_numbers)}, ignored)
    if left_out and not reading.weights_only:
        run.notices.append(
            f"The names do not say which checkpoint the optimizer state in {listing(left_out)} belongs to, so it is "
            "left out. To convert it, name that file and the weights as two sources, without --all."
        )
    return run


def _saves_by_namesake(sorted_files: SortedFiles) -> dict[FileSet, Save]:
    """A save for each draft and for each folder that cannot be listed, by the files after which it is named."""
    drafts = [draft for draft in sorted_files.drafts if Holds.DOUBT not in draft.series.holds]
    saves = {}
    for draft, save in zip(drafts, _spelled(completed(sorted_files, drafts), sorted_files), strict=True):
        saves[_namesake(draft, sorted_files)] = save
    for draft in sorted_files.drafts:
        if Holds.DOUBT in draft.series.holds:
            files = draft.weights
            saves[files] = Save(source=files.paths[0], weights=files.frozen(), refusal=draft.series.error)
    claimed = {folder for save in saves.values() for folder in save.unlisted}
    for folder in sorted_files.sampler.listing.unlisted:
        if folder not in claimed:
            saves[FileSet([filenames.parse_name(folder)])] = Save(source=folder, refusal=cannot_be_listed(folder))
    return saves


def _namesake(draft: Draft, sorted_files: SortedFiles) -> FileSet:
    """The files after whose path a save is named."""
    trainer_folder = sorted_files.trainers.get(draft)
    if (
        trainer_folder is not None
        and trainer_folder.arrangement.cuts_rows
        and trainer_folder.folder != draft.weights.paths[0].parent
    ):
        return FileSet([filenames.parse_name(trainer_folder.folder)])
    return draft.experts or draft.weights


def _unclaimed_optimizers(sorted_files: SortedFiles, saves: list[Save]) -> tuple[list[FileSet], list[Location]]:
    """Optimizer state that no save took: the sets whose weights must have been lost, and all other files."""
    used = {path for save in saves for path in save.paths}
    holding = [series for series in sorted_files.others if Holds.OPTIMIZER in series.holds]
    usual = {name.template for series in holding for name in series.names if name.path in used}
    without_weights, left_out = [], []
    for series in holding:
        names = [name for name in series.names if name.path in sorted_files.sampler.wanted and name.path not in used]
        if names and names[0].template in usual:
            without_weights += split_into_sets(names)
        else:
            left_out += [name.path for name in names]
    return without_weights, left_out


def _spelled(saves: list[Save], sorted_files: SortedFiles) -> list[Save]:
    """A save is spelled as its folder if it is alone there and all of it was searched, and else as its first file."""
    searched = set(sorted_files.sampler.listing.searched)
    saves_below = Counter(above for save in saves for above in save.source.parent.upwards())
    spelled = []
    for save in saves:
        paths = save.paths
        folder = _folder_around(paths, save.source.parent)
        is_alone = folder is not None and saves_below[folder] == 1 and searched.issuperset(paths)
        spelled.append(replace(save, source=folder) if folder is not None and is_alone else save)
    return spelled


def root_of(sources: list[Location]) -> Location | None:
    """The folder around all that the sources can match, now or later. None if they are in several stores."""
    folders = [_fixed_folder(source).absolute() for source in sources]
    if any(folder.store != folders[0].store for folder in folders):
        return None
    return _folder_around(folders, folders[0])


def _folder_around(paths: list[Location], start: Location) -> Location | None:
    """The innermost folder, from `start` upwards, that has all the paths."""
    for folder in start.upwards():
        if all(path.is_within(folder) for path in paths):
            return folder
    return None


def _fixed_folder(source: Location) -> Location:
    """The folder of a source, or the one above the first wildcard of a glob."""
    with contextlib.suppress(CheckpointError):  # it is refused when it is searched
        source = through_archive(source)
    if source.exists():
        return source if source.is_folder() else source.parent
    return next(folder for folder in source.upwards() if not GLOB_SIGN.search(str(folder.path)))


def _by_numbers(name: str) -> list[object]:
    """A key that sorts step_20 before step_100."""
    segments = re.split("([0-9]+)", name)
    return [[int(segment) if place % 2 else segment for place, segment in enumerate(segments)], name]
