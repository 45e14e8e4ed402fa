"""From what the user named to lists of files."""

import functools
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from compat.checkpoint import assumptions, limits
from compat.checkpoint.containers import dcp_folder, safetensors_file
from compat.checkpoint.errors import CheckpointError, MissingError, UnsupportedError
from compat.checkpoint.stores import Location, Spelling, StorageOptions, locate
from compat.checkpoint.tensors.storage import SourceFile

Source = Spelling | Iterable[Spelling]

_NAME_A_SOURCE = "Name a checkpoint's folder or files."


@dataclass
class Found:
    """The files that a source leads to."""

    named: list[Location]  # one by one, or by a glob
    searched: list[Location]  # in a named folder
    nearby: list[Location]  # beside a named file: its siblings may be among them


def source_paths(source: Source, storage_options: StorageOptions = None) -> list[Location]:
    spellings = [source] if isinstance(source, str | os.PathLike | Location) else source
    paths = [locate(spelling, storage_options) for spelling in spellings]
    if not paths:
        raise MissingError("no source was given", advice=_NAME_A_SOURCE)
    return paths


def find_files(sources: list[Location], exclude: Location | None = None) -> Found:
    """Find the files of a source. `exclude` is the destination, which may lie inside a source folder."""
    named, searched = _named_and_searched(sources)
    nearby = _files_beside(named)
    if exclude is not None:
        target = exclude.resolved()
        searched = [path for path in searched if not path.resolved().is_within(target)]
        nearby = [path for path in nearby if not path.resolved().is_within(target)]
    index_of = _indexes([*named, *searched, *nearby])
    seen: set[Location] = set()
    return Found(*(_new(paths, index_of, seen) for paths in (named, searched, nearby)))


def _named_and_searched(sources: list[Location]) -> tuple[list[Location], list[Location]]:
    named: list[Location] = []
    searched: list[Location] = []
    index_in = functools.cache(dcp_folder.index_in)
    for path in (match for source in sources for match in _expand(source)):
        if path.is_folder():
            searched += _limited(_walk(path), path)
        else:
            named.append(index_in(path.parent) if dcp_folder.is_member(path.name) else path)
    tidy = [path for path in named if not _is_leftover(path.name)]  # a shell's * brings them
    return tidy or named, searched


def _files_beside(named: list[Location]) -> list[Location]:
    parents = dict.fromkeys(path.parent for path in named)
    folders = dict.fromkeys(folder for parent in parents for folder in _folders_like(parent))
    beside = (path for folder in folders for path in _limited(_entries(folder), folder))
    return [path for path in beside if not dcp_folder.is_member(path.name) and not path.is_folder()]


def _expand(source: Location) -> list[Location]:
    if source.exists():
        return [source]
    if not re.search(r"[*?[]", str(source.path)):
        raise MissingError("does not exist", file=source, advice=_NAME_A_SOURCE)
    matches = _limited(source.glob(), source)
    if not matches:
        raise MissingError("matches no file", file=source, advice=_NAME_A_SOURCE)
    return sorted(matches)


def _entries(folder: Location) -> list[Location]:
    """What a folder holds, without hidden files and leftovers. One that cannot be listed holds nothing for us."""
    try:
        names = folder.names()
    except OSError:
        return []
    return [folder / name for name in names if not name.startswith(assumptions.HIDDEN) and not _is_leftover(name)]


def _is_leftover(name: str) -> bool:
    return name.lower().endswith(assumptions.LEFTOVER_SUFFIXES)


def _walk(top: Location) -> Iterator[Location]:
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
        is_folder = {path: path.is_folder() for path in _entries(folder)}
        if any(dcp_folder.is_member(path.name) for path in is_folder):
            yield dcp_folder.index_in(folder)
        yield from (path for path in is_folder if not is_folder[path] and not dcp_folder.is_member(path.name))
        # Links come last, so that a folder is known by its own name.
        pending += sorted(filter(is_folder.get, reversed(is_folder)), key=lambda path: not path.is_link())


def _limited(paths: Iterable[Location], source: Location) -> list[Location]:
    kept = []
    for path in paths:
        kept.append(path)
        if len(kept) > limits.FILES:
            advice = "Name the checkpoint's own folder."
            raise UnsupportedError(f"is past the limit of {limits.FILES:,} files", file=source, advice=advice)
    return kept


def _folders_like(folder: Location) -> list[Location]:
    """The folder, and those whose names differ from it only in numbers: each rank may have had its own."""
    absolute = folder.absolute()
    pattern = re.sub("[0-9]+", "0", absolute.name)
    above = folder.parent if folder.name == absolute.name else absolute.parent
    others = _entries(above) if "0" in pattern else []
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
