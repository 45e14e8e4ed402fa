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
    arrangement: trainers.Arrangement
    folder: Location

    def files(self, pattern: str | None, folders: Folders) -> list[Location]:
        """The files whose paths below the folder match one of the arrangement's patterns."""
        if pattern is None:
            return []
        paths = [self.folder]
        for step in pattern.split("/"):
            matches = []
            for path in paths:
                matches += [path / name for name in folders.names(path) or () if re.fullmatch(step, name)]
            paths = matches
        return paths

    def unlisted(self, folders: Folders) -> list[Location]:
        """The folders on the way to the optimizer state and the counters that cannot be listed."""
        on_the_way = []
        for pattern in filter(None, [self.arrangement.optimizer, *self.arrangement.state.values()]):
            steps = pattern.split("/")
            for depth in range(1, len(steps)):
                on_the_way += self.files("/".join(steps[:depth]), folders)
        return [path for path in on_the_way if path.is_folder() and folders.names(path) is None]

    def sets(self, pattern: str | None, folders: Folders) -> list[FileSet]:
        """The files that match a pattern, as one set for each save."""
        series = filenames.group_by_series(self.files(pattern, folders))
        return [file_set for names in series for file_set in split_into_sets(names)]

    def step_of(self, weights: FileSet) -> int:
        """The number that tells a save from the others, where the paths have one."""
        match = at_end(self.arrangement.weights).search(weights.paths[0].absolute().path.as_posix())
        return int(match["step"]) if match else 0

    def other_files(self, folders: Folders) -> list[Location]:
        """The files that are no checkpoint of their own, whatever they hold."""
        patterns = [self.arrangement.copies, self.arrangement.optimizer, *self.arrangement.state.values()]
        return [path for pattern in patterns for path in self.files(pattern, folders)]


def find_trainer_folder(weights: FileSet, folders: Folders) -> TrainerFolder | None:
    """The trainer's folder that these weights are in, if their path and the files around them show one."""
    for candidate in itertools.starmap(TrainerFolder, trainers.folders_around(weights.paths[0])):
        if candidate.arrangement.mark is None or candidate.files(candidate.arrangement.mark, folders):
            return candidate
    return None
