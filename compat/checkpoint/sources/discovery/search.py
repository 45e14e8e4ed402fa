"""From what the user named to lists of files."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from compat.checkpoint import assumptions, limits
from compat.checkpoint.containers import dcp_folder, safetensors_file
from compat.checkpoint.errors import CheckpointError, MissingError, UnsupportedError
from compat.checkpoint.sources.discovery import filenames
from compat.checkpoint.stores import Location, Spelling, StorageOptions, locate_all
from compat.checkpoint.stores.store import by_store
from compat.checkpoint.stores.tar import through_archive
from compat.checkpoint.tensors.storage import SourceFile

Source = Spelling | Iterable[Spelling]

GLOB_SIGN = re.compile(r"[*?[]")
_NAME_A_SOURCE = "Name a checkpoint's folder or files."


@dataclass
class Found:
    """The files that a source leads to."""

    named: list[Location]  # one by one, or by a glob
    searched: list[Location]  # in a named folder
    nearby: list[Location]  # beside a named file: its siblings may be among them


class Picked(list[Location]):
    """The paths that name one checkpoint of a run. Its files are known, so the run is not searched again."""

    def __init__(self, paths: Iterable[Location], found: Found | None) -> None:
        super().__init__(paths)
        self.found = found  # None for a folder that could not be listed


class FoundSource(str):
    """A source that `find` gives: the path of a checkpoint's folder or first file, which also knows its other files."""

    name: str  # what `{name}` stands for
    picked: Picked

    def stored_files(self) -> list[Location]:
        """All of its files, with those that are read through an index."""
        found = self.picked.found or Found([], [], [])
        return [file for path in (*found.named, *found.searched) for file in _stored_files(path)]


def source_paths(source: Source, storage_options: StorageOptions = None) -> list[Location]:
    if isinstance(source, FoundSource | Picked):
        picked = source.picked if isinstance(source, FoundSource) else source
        for store, _ in by_store(picked):
            store.forget()  # the search may be long ago
        return picked
    spellings = [source] if isinstance(source, str | os.PathLike | Location) else source
    paths = locate_all(spellings, storage_options)
    if not paths:
        raise MissingError("no source was given", advice=_NAME_A_SOURCE)
    return paths


def find_files(sources: list[Location], exclude: Location | None = None) -> Found:
    """Find the files of a source. `exclude` is the destination, which may lie inside a source folder."""
    if isinstance(sources, Picked) and sources.found is not None:
        return sources.found
    named, searched = _named_and_searched(sources, limits.FILES, [])
    nearby = _files_beside(named, limits.FILES)
    if exclude is not None and not _is_one_of_a_set(exclude.resolved(), [*named, *searched, *nearby]):
        target = exclude.resolved()
        searched = [path for path in searched if not path.resolved().is_within(target)]
        nearby = [path for path in nearby if not path.resolved().is_within(target)]
    return _each_once(named, searched, nearby)


def find_files_alone(sources: list[Location]) -> Found:
    """Find the files of an output. Only one of several, which has an index, needs a look at its neighbours."""
    named, searched = _named_and_searched(sources, limits.FILES, [])
    nearby = _files_beside([path for path in named if "-of-" in path.name], limits.FILES)
    return replace(_each_once(named, searched, nearby), nearby=[])


def find_run_files(sources: list[Location], is_output: Callable[[Location], bool]) -> tuple[Found, list[Location]]:
    """The files of all checkpoints under a source, and the folders in it that cannot be listed."""
    unlisted: list[Location] = []
    named: list[Location] = []
    searched: list[Location] = []
    matches = [match for source in sources for match in _matches(source, limits.RUN_FILES)]
    for match in [match for match in matches if not _is_leftover(match.name)] or matches:
        try:
            own_named, own_searched = _named_and_searched([match], limits.RUN_FILES, unlisted)
        except CheckpointError:
            if len(matches) == 1:
                raise
            unlisted.append(match)
        else:
            named += own_named
            searched += [file for path in own_searched for file in _unpacked(path, unlisted)]
    nearby = _files_beside(named, limits.RUN_FILES)
    kept = ([path for path in paths if not is_output(path)] for paths in (named, searched, nearby))
    return _each_once(*kept), [folder for folder in unlisted if folder.name != assumptions.SYSTEM_FOLDER]


def is_unreadable_index(path: Location) -> bool:
    return path.name.endswith(safetensors_file.INDEX_SUFFIX) and _stored_files(path) == [path]


def _unpacked(path: Location, unlisted: list[Location]) -> list[Location]:
    """The file itself, or the files in it if it is a tar archive. A damaged one counts as a folder without a list."""
    try:
        inside = through_archive(path) if path.suffix.lower() == ".tar" else path
    except CheckpointError:
        unlisted.append(path)
        return []
    return [path] if inside.store is path.store else _limited(_walk(inside, unlisted), path, limits.RUN_FILES)


def _stored_files(path: Location) -> list[Location]:
    """A file, and those that are read through it."""
    with contextlib.suppress(CheckpointError, OSError):
        if dcp_folder.is_index(path.name):
            members = (path.with_name(name) for name in path.parent.names() if dcp_folder.is_member(name))
            return list(dict.fromkeys([path, *members]))
        if path.name.endswith(safetensors_file.INDEX_SUFFIX):
            return [path, *dict.fromkeys(safetensors_file.indexed_files(SourceFile(path)).values())]
    return [path]


def _each_once(named: list[Location], searched: list[Location], nearby: list[Location]) -> Found:
    index_of = _indexes([*named, *searched, *nearby])
    seen: set[Location] = set()
    return Found(*(_new(paths, index_of, seen) for paths in (named, searched, nearby)))


def _is_one_of_a_set(target: Location, paths: list[Location]) -> bool:
    """Whether a file is numbered as a rank or a part among these. Then it is no earlier output, whoever wrote it."""
    if not target.is_file():
        return False
    for series in filenames.group_by_series(paths):
        numbered = {filenames.labelled(series, role) for role in (filenames.Role.RANK, filenames.Role.PART)}
        if numbered & set(filenames.varying(series)) and any(name.path.resolved() == target for name in series):
            return True
    return False


def _named_and_searched(
    sources: list[Location], most: int, unlisted: list[Location]
) -> tuple[list[Location], list[Location]]:
    named: list[Location] = []
    searched: list[Location] = []
    index_in = functools.cache(dcp_folder.index_in)
    for path in (match for source in sources for match in _expand(source, most)):
        if path.is_folder():
            searched += _limited(_walk(path, unlisted), path, most)
        else:
            named.append(index_in(path.parent) if dcp_folder.is_member(path.name) else path)
    tidy = [path for path in named if not _is_leftover(path.name)]  # a shell's * brings them
    return tidy or named, searched


def _files_beside(named: list[Location], most: int) -> list[Location]:
    folders: dict[Location, None] = {}
    for parent in (path.parent for path in named):
        if parent not in folders:
            folders |= dict.fromkeys(_folders_like(parent))
    beside = (path for folder in folders for path in _limited(_entries(folder, []), folder, most))
    return [path for path in beside if not dcp_folder.is_member(path.name) and not path.is_folder()]


def _expand(source: Location, most: int) -> list[Location]:
    return [through_archive(match) for match in _matches(source, most)]


def _matches(source: Location, most: int) -> list[Location]:
    if source.is_file():
        return [source]
    source = through_archive(source)
    if source.exists():
        return [source]
    if not GLOB_SIGN.search(str(source.path)):
        raise MissingError("does not exist", file=source, advice=_NAME_A_SOURCE)
    matches = _limited(source.glob(), source, most)
    if not matches:
        raise MissingError("matches no file", file=source, advice=_NAME_A_SOURCE)
    return sorted(matches)


def _entries(folder: Location, unlisted: list[Location]) -> list[Location]:
    """What a folder holds, without hidden files and leftovers. One that cannot be listed is added to `unlisted`."""
    try:
        names = folder.names()
    except OSError:
        unlisted.append(folder)
        return []
    return [folder / name for name in names if not name.startswith(assumptions.HIDDEN) and not _is_leftover(name)]


def _is_leftover(name: str) -> bool:
    return name.lower().endswith(assumptions.LEFTOVER_SUFFIXES)


def _walk(top: Location, unlisted: list[Location]) -> Iterator[Location]:
    try:
        top.names()
    except OSError:
        raise CheckpointError("cannot be listed", file=top, advice="Check the folder's permissions.") from None
    pending, visited = [top], set()
    while pending:
        folder = pending.pop()
        if (real := folder.resolved()) in visited:
            continue
        visited.add(real)
        is_folder = {path: path.is_folder() for path in _entries(folder, unlisted)}
        if any(dcp_folder.is_member(path.name) for path in is_folder):
            yield dcp_folder.index_in(folder)
        yield from (path for path in is_folder if not is_folder[path] and not dcp_folder.is_member(path.name))
        # Links come last, so that a folder is known by its own name.
        pending += sorted(filter(is_folder.get, reversed(is_folder)), key=lambda path: not path.is_link())


def _limited(paths: Iterable[Location], source: Location, most: int) -> list[Location]:
    kept = []
    for path in paths:
        kept.append(path)
        if len(kept) > most:
            advice = "Name the checkpoint's own folder."
            raise UnsupportedError(f"is past the limit of {most:,} files", file=source, advice=advice)
    return kept


def _folders_like(folder: Location) -> list[Location]:
    """The folder, and those whose names differ from it only in numbers: each rank may have had its own."""
    absolute = folder.absolute()
    pattern = re.sub("[0-9]+", "0", absolute.name)
    above = folder.parent if folder.name == absolute.name else absolute.parent
    others = _entries(above, []) if "0" in pattern else []
    return [folder, *(p for p in others if p.name != absolute.name and re.sub("[0-9]+", "0", p.name) == pattern)]


def _indexes(paths: list[Location]) -> dict[Location, Location]:
    """The index that lists each file. Such a file is read through it."""
    index_of: dict[Location, Location] = {}
    for index in (path for path in paths if path.name.endswith(safetensors_file.INDEX_SUFFIX)):
        try:
            listed = set(safetensors_file.indexed_files(SourceFile(index)).values())
        except CheckpointError:
            continue  # it is refused when it is read
        index_of |= {path.absolute(): index for path in listed}
    return index_of


def _new(paths: list[Location], index_of: dict[Location, Location], seen: set[Location]) -> list[Location]:
    kept = []
    for path in (index_of.get(path.absolute(), path) for path in paths):
        if path.absolute() not in seen:
            seen.add(path.absolute())
            kept.append(path)
    return kept
