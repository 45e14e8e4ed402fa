"""The files of one checkpoint of a run, and the folder that they are in."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from compat.checkpoint.sources.discovery.filenames import FileSet
from compat.checkpoint.sources.discovery.search import Found
from compat.checkpoint.stores import Location


@dataclass(eq=False)
class Save:
    """The files of one checkpoint."""

    main: FileSet  # its path names the save
    others: list[FileSet] = field(default_factory=list)
    index: Location | None = None  # the file that lists the shards
    has_weights: bool = True

    @property
    def paths(self) -> list[Location]:
        return [path for found in (self.main, *self.others) for path in found.paths]

    @property
    def found(self) -> Found:
        paths = self.paths
        if self.index is not None:
            return Found([self.index], [path for found in self.others for path in found.paths], [])
        return Found(paths, [], []) if len(paths) == 1 and self.has_weights else Found([], paths, [])


def folder_of(found: FileSet) -> Location:
    """The innermost folder around all files of a set."""
    parents = [parent.absolute() for parent in dict.fromkeys(path.parent for path in found.paths)]
    return next(folder for folder in upwards(parents[0]) if all(parent.is_within(folder) for parent in parents))


def upwards(folder: Location) -> Iterator[Location]:
    """A folder, and all above it."""
    yield folder
    yield from (Location(folder.store, path) for path in folder.path.parents)
