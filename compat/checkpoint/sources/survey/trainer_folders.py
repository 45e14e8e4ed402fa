"""Apply a trainer's record of where it puts its files."""

import itertools
import re
from typing import NamedTuple

from compat.checkpoint import trainers
from compat.checkpoint.sources.survey import filenames
from compat.checkpoint.sources.survey.file_sets import FileSet, split_into_sets
from compat.checkpoint.sources.survey.listing import Folders
from compat.checkpoint.stores import Location
from compat.checkpoint.trainers.trainer import at_end


class TrainerFolder(NamedTuple):
    """A checkpoint that a known trainer wrote."""

    trainer: trainers.Trainer
    layout: trainers.Folder
    folder: Location

    def files(self, pattern: str | None, folders: Folders) -> list[Location]:
        """The files whose paths below the folder match one of the layout's patterns."""
        paths = [] if pattern is None else [self.folder]
        for step in (pattern or "").split("/"):
            paths = [path / name for path in paths for name in folders.names(path) or () if re.fullmatch(step, name)]
        return paths

    def unlisted(self, folders: Folders) -> list[Location]:
        """The folders on the way to the optimizer state and the counters that cannot be listed."""
        ways = [pattern.split("/") for pattern in filter(None, [self.layout.optimizer, *self.layout.state.values()])]
        patterns = ["/".join(steps[:depth]) for steps in ways for depth in range(1, len(steps))]
        paths = [path for pattern in patterns for path in self.files(pattern, folders)]
        return [path for path in paths if path.is_folder() and folders.names(path) is None]

    def sets(self, pattern: str | None, folders: Folders) -> list[FileSet]:
        series = filenames.group_by_series(self.files(pattern, folders))
        return [found for names in series for found in split_into_sets(names)]

    def step_of(self, weights: FileSet) -> int:
        """The number that tells a save from the others, for a layout that has one."""
        match = at_end(self.layout.weights).search(weights.paths[0].absolute().path.as_posix())
        return int(match["step"]) if match else 0

    def other_files(self, folders: Folders) -> list[Location]:
        """The files that are no checkpoint of their own, whatever they hold."""
        patterns = [self.layout.copies, self.layout.optimizer, *self.layout.state.values()]
        return [path for pattern in patterns for path in self.files(pattern, folders)]


def trainer_folder(weights: FileSet, folders: Folders) -> TrainerFolder | None:
    for candidate in itertools.starmap(TrainerFolder, trainers.folders_around(weights.paths[0])):
        if candidate.layout.mark is None or candidate.files(candidate.layout.mark, folders):
            return candidate
    return None
