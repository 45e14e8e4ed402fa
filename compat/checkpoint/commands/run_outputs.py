"""The outputs of a whole run: where each goes, and which of the run's files they must leave alone."""

import functools
import re
from collections import defaultdict

from compat.checkpoint.errors import CheckpointError, DestinationError
from compat.checkpoint.outputs.destination import may_be_a_source, require_apart
from compat.checkpoint.outputs.formats import Output
from compat.checkpoint.stores import Location

PLACEHOLDER = "{name}"


class Outputs:
    """An output whose destination has `{name}` in it. The pattern decides the format, so no name can change it."""

    def __init__(self, pattern: Output, root: Location | None) -> None:
        """`root` is the run's folder."""
        self._pattern, self._root = pattern, root and root.resolved()
        self._resolved = functools.cache(Location.resolved)
        self._folder = next(above for above in pattern.destination.upwards() if PLACEHOLDER not in str(above.path))
        self._parts = pattern.destination.path.relative_to(self._folder.path).parts
        self._matchers = [re.compile(re.escape(part).replace(re.escape(PLACEHOLDER), ".+")) for part in self._parts]
        self.in_the_run: dict[Location, None] = {}  # the destinations that the search of the run came upon

    def of(self, name: str) -> Output:
        return self._pattern.at(self._folder / "/".join(self._parts).replace(PLACEHOLDER, name))

    def has(self, path: Location) -> bool:
        """Whether an earlier run may have written this file, also for a checkpoint that is gone by now."""
        file = self._resolved(path.parent) / path.name
        place = file.parent if self._pattern.is_folder else file
        try:
            if not self._matches(place) or may_be_a_source(path):
                return False
            if self._pattern.is_folder and not self._pattern.format.files_in(place, place.names()):
                return False
        except (CheckpointError, OSError):
            return False
        self.in_the_run[place] = None
        return True

    def _matches(self, place: Location) -> bool:
        folder = self._resolved(self._folder)
        if not place.is_within(folder) or (self._root is not None and self._root.is_within(place)):
            return False
        parts = place.path.relative_to(folder.path).parts
        return len(parts) == len(self._matchers) and all(map(re.Pattern.fullmatch, self._matchers, parts))

    def require_no_checkpoint_of_the_run(self, destination: Location, sources: list[Location]) -> None:
        """For a destination that does not verify. Among the run's own files, nothing tells it from a checkpoint."""
        folder = self._resolved(self._folder)
        if destination.resolved() in self.in_the_run and any(file.resolved().is_within(folder) for file in sources):
            raise DestinationError(
                "lies among the run's checkpoints and is not this one's output, so it may be a checkpoint itself",
                file=destination,
                advice="Delete it if it is an older output, or write the outputs into a folder of their own.",
            )


class SourceGuard:
    """Refuses a destination that is a file of any checkpoint of the run, or a folder above one."""

    def __init__(self, files: list[Location]) -> None:
        self.files = files

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Location]]:
        """Each file, under its own name and under those of the folders that no earlier file is in."""
        by_name, seen = defaultdict(list), set()
        for file in self.files:
            for place in (*file.absolute().upwards(), *file.resolved().upwards()):
                if place not in seen:
                    seen.add(place)
                    by_name[place.name.casefold()].append(file)
        return by_name

    def require_apart(self, destination: Location) -> None:
        for name in {destination.name.casefold(), destination.resolved().name.casefold()}:
            require_apart(destination, self._by_name.get(name, []))
