"""The outputs of a whole run: where each goes, and what to do with one that is there."""

import functools
import re
from collections import Counter, defaultdict
from dataclasses import replace

from compat.checkpoint.commands.conversion import prepare
from compat.checkpoint.commands.reports import Verdict
from compat.checkpoint.commands.verification import compare
from compat.checkpoint.errors import (
    AmbiguousError,
    CheckpointError,
    DamagedError,
    DestinationError,
    MismatchError,
    MissingError,
    UnsupportedError,
    writing_to,
)
from compat.checkpoint.options import Reading
from compat.checkpoint.outputs.destination import may_be_a_source, require_apart
from compat.checkpoint.outputs.formats import Output
from compat.checkpoint.outputs.plan import OutputPlan
from compat.checkpoint.sources.discovery.runs.save import upwards
from compat.checkpoint.stores import Location

PLACEHOLDER = "{name}"
_OF_THE_CONTENT = (AmbiguousError, DamagedError, MismatchError, MissingError, UnsupportedError)  # and not of the store


class Outputs:
    """An output whose destination has `{name}` in it. The pattern decides the format, so no name can change it."""

    def __init__(self, pattern: Output, root: Location | None) -> None:
        """`root` is the run's folder."""
        self._pattern, self._root = pattern, root and root.resolved()
        self._resolved = functools.cache(Location.resolved)
        self._folder = next(own for own in upwards(pattern.destination) if PLACEHOLDER not in str(own.path))
        self._parts = pattern.destination.path.relative_to(self._folder.path).parts
        self._matchers = [re.compile(re.escape(part).replace(re.escape(PLACEHOLDER), ".+")) for part in self._parts]

    def of(self, name: str) -> Output:
        destination = self._folder / "/".join(self._parts).replace(PLACEHOLDER, name)
        return replace(self._pattern, destination=destination)

    def has(self, path: Location) -> bool:
        """Whether an earlier run may have written this file, also for a checkpoint that is gone by now."""
        file = self._resolved(path.parent) / path.name
        places = (file, file.parent) if self._pattern.format.suffixes else (file.parent,)
        if not any(map(self._matches, places)):
            return False
        try:
            return not may_be_a_source(path)
        except CheckpointError:
            return False

    def _matches(self, place: Location) -> bool:
        folder = self._resolved(self._folder)
        if not place.is_within(folder) or (self._root is not None and self._root.is_within(place)):
            return False
        parts = place.path.relative_to(folder.path).parts
        return len(parts) == len(self._matchers) and all(map(re.Pattern.fullmatch, self._matchers, parts))


class SourceGuard:
    """Refuses a destination that is a file of any checkpoint of the run, or a folder above one."""

    def __init__(self, files: list[Location]) -> None:
        self._files = files

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Location]]:
        """Each file, under its own name and under those of the folders that no earlier file is in."""
        by_name, seen = defaultdict(list), set()
        for file in self._files:
            for place in (*upwards(file.absolute()), *upwards(file.resolved())):
                if place not in seen:
                    seen.add(place)
                    by_name[place.name.casefold()].append(file)
        return by_name

    def require_apart(self, destination: Location) -> None:
        for name in {destination.name.casefold(), destination.resolved().name.casefold()}:
            require_apart(destination, self._by_name.get(name, []))


def standing_output(sources: list[Location], reading: Reading, output: Output, overwrite: bool) -> Verdict | None:
    """The verdict on an output that is there and stays. None if it is to be replaced."""
    destination = output.destination
    _, plan = prepare(sources, reading, output, progress=True)
    try:
        verdict = compare(sources, destination, reading, config=output.writing.config or None)
    except CheckpointError as error:
        if overwrite or _is_beyond_use(destination, error):
            return None
        if not isinstance(error, _OF_THE_CONTENT) or not _is_about(destination, error):
            raise
        reasons = [f"{error.file} {error.cause}"]
    else:
        reasons = verdict.differences or ([] if _has_size_of(plan, destination) else ["it has another form or size"])
        if not reasons:
            return verdict
    if overwrite:
        return None
    raise DestinationError(
        "already exists, and is not what this checkpoint converts to:",
        file=destination,
        details=reasons,
        most_shown=3,
        advice="Pass --overwrite, which still leaves outputs that verify alone, or choose another path.",
    )


def _is_about(destination: Location, error: CheckpointError) -> bool:
    file, own = error.file or "", str(destination)
    return file.startswith(own) and file[len(own) :][:1] in ("", "/", "\\")


def _is_beyond_use(destination: Location, error: CheckpointError) -> bool:
    """Whether an output is empty, cut short or fails its checksums, so that replacing it loses nothing."""
    with writing_to(destination):
        if destination.is_file() and destination.status().size == 0:
            return True
    return isinstance(error, DamagedError) and _is_about(destination, error) and not may_be_a_source(destination)


def _has_size_of(plan: OutputPlan, destination: Location) -> bool:
    """`verify` takes an output in any form. The sizes of its files show whether it is in the one that is asked for."""
    if plan.is_folder != destination.is_folder():
        return False
    with writing_to(destination):
        files = [destination / name for name in destination.names()] if plan.is_folder else [destination]
        sizes = Counter(file.status().size for file in files if file.is_file())
    return Counter(file.size for file in plan.files if file.extents) <= sizes
