"""From what the user named to lists of files."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from compat.checkpoint import limits
from compat.checkpoint.containers import dcp_folder, safetensors_file
from compat.checkpoint.errors import CheckpointError, MissingError, UnsupportedError
from compat.checkpoint.tensors.storage import SourceFile

Source = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_LEFTOVER_SUFFIXES = (".bak", ".crdownload", ".lock", ".md5", ".old", ".orig", ".partial", ".sha256", ".tmp", "~")


@dataclass
class Found:
    named: list[Path]  # one by one, or by a glob
    searched: list[Path]  # in a named folder
    nearby: list[Path]  # beside a named file: its siblings may be among them


def source_paths(source: Source) -> list[Path]:
    paths = [Path(source)] if isinstance(source, str | os.PathLike) else [Path(path) for path in source]
    if not paths:
        raise MissingError("no source was given", advice="Name a checkpoint's folder or files.")
    return paths


def find_files(sources: list[Path], exclude: Path | None = None) -> Found:
    """`exclude` is the destination, which may lie inside a source folder."""
    named: list[Path] = []
    searched: list[Path] = []
    for path in (match for source in sources for match in _expand(source)):
        if path.is_dir():
            searched += _limited(_walk(path, set()), path)
        else:
            named.append(path.with_name(dcp_folder.METADATA_NAME) if path.suffix == dcp_folder.DATA_SUFFIX else path)
    named = [path for path in named if not _is_leftover(path.name)] or named  # as a shell's * brings them
    folders = dict.fromkeys(folder for parent in {path.parent for path in named} for folder in _folders_like(parent))
    nearby = [path for folder in folders for path in _limited(_entries(folder), folder) if not path.is_dir()]
    if exclude is not None:
        target = os.path.join(os.path.realpath(exclude), "")
        searched, nearby = (
            [path for path in paths if not os.path.join(os.path.realpath(path), "").startswith(target)]
            for paths in (searched, nearby)
        )
    index_of = _indexes([*named, *searched, *nearby])
    seen: set[str] = set()
    return Found(*(_new(paths, index_of, seen) for paths in (named, searched, nearby)))


def _expand(source: Path) -> list[Path]:
    source = Path(os.path.expanduser(source))
    if os.path.lexists(source):
        return [source]
    if not re.search(r"[*?[]", str(source)):
        raise MissingError("does not exist", file=source, advice="Name a checkpoint's folder or files.")
    matches = _limited(map(Path, glob.iglob(str(source), recursive=True)), source)
    if not matches:
        raise MissingError("matches no file", file=source, advice="Name a checkpoint's folder or files.")
    return sorted(matches)


def _entries(folder: Path) -> Iterator[Path]:
    """Without hidden files and leftovers. A folder that cannot be listed holds nothing for us."""
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return
    for name in names:
        if not name.startswith((".", "__MACOSX")) and not _is_leftover(name):
            yield folder / name


def _is_leftover(name: str) -> bool:
    return name.lower().endswith(_LEFTOVER_SUFFIXES)


def _walk(top: Path, visited: set[str]) -> Iterator[Path]:
    if not os.access(top, os.R_OK | os.X_OK):
        raise CheckpointError("cannot be listed", file=top, advice="Check the folder's permissions.")
    pending = [top]
    while pending:
        folder = pending.pop()
        if os.path.realpath(folder) in visited:
            continue
        visited.add(os.path.realpath(folder))
        entries = list(_entries(folder))
        if any(path.suffix == dcp_folder.DATA_SUFFIX for path in entries):
            yield folder / dcp_folder.METADATA_NAME
        yield from (path for path in entries if not path.is_dir() and path.suffix != dcp_folder.DATA_SUFFIX)
        # Links come last, so that a folder is known by its own name.
        pending += sorted((path for path in reversed(entries) if path.is_dir()), key=lambda p: not p.is_symlink())


def _limited(paths: Iterable[Path], source: Path) -> list[Path]:
    kept = []
    for path in paths:
        kept.append(path)
        if len(kept) > limits.FILES:
            advice = "Name the checkpoint's own folder."
            raise UnsupportedError(f"is past the limit of {limits.FILES:,} files", file=source, advice=advice)
    return kept


def _folders_like(folder: Path) -> list[Path]:
    """The folder, and those whose names differ from it only in numbers: each rank may have had its own."""
    absolute = Path(os.path.abspath(folder))
    pattern = re.sub("[0-9]+", "0", absolute.name)
    above = folder.parent if folder.name == absolute.name else absolute.parent
    others = _entries(above) if "0" in pattern else ()
    return [folder, *(p for p in others if p.name != absolute.name and re.sub("[0-9]+", "0", p.name) == pattern)]


def _indexes(paths: list[Path]) -> dict[str, Path]:
    """Files that an index lists are read through it."""
    index_of: dict[str, Path] = {}
    for index in (path for path in paths if path.name.endswith(safetensors_file.INDEX_SUFFIX)):
        try:
            listed = set(safetensors_file.indexed_files(SourceFile(index)).values())
        except CheckpointError:
            continue  # it is refused when it is read
        index_of |= {os.path.abspath(path): index for path in listed}
    return index_of


def _new(paths: list[Path], index_of: dict[str, Path], seen: set[str]) -> list[Path]:
    kept = []
    for path in (index_of.get(os.path.abspath(path), path) for path in paths):
        if os.path.abspath(path) not in seen:
            seen.add(os.path.abspath(path))
            kept.append(path)
    return kept
