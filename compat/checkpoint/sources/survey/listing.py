"""From what the user named to lists of files. No other code of `sources` lists a folder."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from compat.checkpoint import trainers
from compat.checkpoint.containers import dcp_folder, safetensors_file
from compat.checkpoint.errors import CheckpointError, MissingError, UnsupportedError
from compat.checkpoint.policy import assumptions, limits
from compat.checkpoint.sources.survey import filenames
from compat.checkpoint.stores import Location
from compat.checkpoint.stores.store import Kind
from compat.checkpoint.stores.tar import through_archive
from compat.checkpoint.tensors.storage import SourceFile

GLOB_SIGN = re.compile(r"[*?[]")
NAME_A_SOURCE = "Name a checkpoint's folder or files."


class Folders:
    """The names in each folder that has been asked for.

    A folder is listed once, and one that cannot be listed is never taken for empty.
    """

    def __init__(self) -> None:
        self._names: dict[Location, list[str] | None] = {}

    def names(self, folder: Location) -> list[str] | None:
        """The names in a folder, or None if it cannot be listed."""
        if folder not in self._names:
            try:
                self._names[folder] = folder.names()
            except OSError:
                self._names[folder] = None
        return self._names[folder]

    def entries(self, folder: Location) -> list[Location]:
        """What a folder is known to hold, without hidden files and leftovers."""
        names = self.names(folder) or []
        return [folder / name for name in names if not name.startswith(assumptions.HIDDEN) and not _is_leftover(name)]

    def has(self, path: Location) -> bool:
        names = self.names(path.parent)
        return path.exists() if names is None else path.name in names


@dataclass(frozen=True)
class Listing:
    """The files that a source leads to. A dcp folder, and the files that an index lists, count as that index."""

    source: Location  # stands for all that the user named
    named: list[Location]  # one by one, or by a glob
    searched: list[Location]  # in a named folder
    nearby: list[Location]  # around what was named: more of its save may be among them
    folders: Folders
    unlisted: list[Location] = field(default_factory=list)  # folders in a named one that cannot be listed
    unlisted_nearby: list[Location] = field(default_factory=list)
    members: dict[Location, tuple[Location, ...]] = field(default_factory=dict)  # of each index, present or not

    @property
    def everything(self) -> list[Location]:
        return [*self.named, *self.searched, *self.nearby]

    def without(self, is_output: Callable[[Location], bool]) -> "Listing":
        """Leave out the files that an earlier conversion wrote."""

        def kept(paths: list[Location]) -> list[Location]:
            return [path for path in paths if not is_output(path)]

        return replace(self, named=kept(self.named), searched=kept(self.searched), nearby=kept(self.nearby))

    def without_destination(self, destination: Location) -> "Listing":
        """Leave out the destination, which may lie inside a source folder. A file that the user named stays."""
        target = destination.resolved()
        kept = self.without(lambda path: path.resolved().is_within(target))
        unlisted = [folder for folder in self.unlisted if not folder.resolved().is_within(target)]
        return replace(kept, named=self.named, unlisted=unlisted)

    def has_a_checkpoint_at(self, destination: Location) -> bool:
        """Whether the files at a destination are among the source's own, and so are no earlier output.

        They are if other files are numbered like them, or if they are the only weights that a trainer's folder has.
        """
        target = destination.resolved()
        inside = {path for path in self.everything if path.resolved().is_within(target)}
        if not inside:
            return False
        for names in filenames.group_by_series(self.everything):
            paths = {name.path for name in names}
            if paths & inside and paths - inside and self._is_series_of_the_source(names):
                return True
        outside = [path for path in self.everything if path not in inside]
        return bool(self._trainers_folders(inside) - self._trainers_folders(outside))

    def _is_series_of_the_source(self, names: list[filenames.Name]) -> bool:
        """A series in a named folder is the source's. One beside a named file is only if it counts ranks or parts."""
        labelled = {filenames.labelled(names, role) for role in filenames.WITHIN_A_SAVE}
        are_searched = not set(self.searched).isdisjoint(name.path for name in names)
        return are_searched or not labelled.isdisjoint(filenames.varying(names))

    def _trainers_folders(self, paths: Iterable[Location]) -> set[Location]:
        """The searched folders in which a trainer's mark shows that one of these files has its weights."""
        folders = set()
        for path in set(self.searched).intersection(paths):
            for _, arrangement, folder in trainers.folders_around(path):
                if arrangement.mark and any(
                    re.fullmatch(arrangement.mark, name) for name in self.folders.names(folder) or ()
                ):
                    folders.add(folder.absolute())
        return folders

    def alone(self) -> "Listing":
        """Keep only what was named. An output is read so, because its neighbours must make no difference."""
        return replace(self, nearby=[], unlisted_nearby=[])


def list_files(sources: list[Location], *, is_whole_run: bool = False) -> Listing:
    """List a source. In a whole run archives are searched too, and one bad match of a glob stops no other."""
    search = _FileSearch(is_whole_run)
    matches = [match for source in sources for match in _matches(source, search.most)]
    without_leftovers = [match for match in matches if not _is_leftover(match.name)]  # a shell's * brings them
    for match in without_leftovers or matches:
        try:
            search.add(through_archive(match))
        except CheckpointError:
            if not is_whole_run or len(matches) == 1:
                raise
            search.unlisted.append(match)
    search.add_surroundings()
    return search.listing(sources[0].parent if sources[1:] and sources[0].is_file() else sources[0])


class _FileSearch:
    """Collects the files of a `Listing`: `add` each source, then `add_surroundings`, and then take the `listing`."""

    def __init__(self, is_whole_run: bool) -> None:
        self._is_whole_run = is_whole_run
        self.most = limits.RUN_FILES if is_whole_run else limits.FILES
        self._folders = Folders()
        self._named: list[Location] = []
        self._searched: list[Location] = []
        self._nearby: list[Location] = []
        self._folders_of_ranks: list[Location] = []  # that were named, and whose siblings hold the other ranks
        self.unlisted: list[Location] = []
        self._unlisted_nearby: list[Location] = []

    def add(self, path: Location) -> None:
        if not path.is_folder():
            is_member = dcp_folder.is_member(path.name)
            self._named.append(self._dcp_index(path.parent) if is_member else path)
            return
        if self._folders.names(path) is None:
            raise cannot_be_listed(path)
        files = _limited(self._walk(path, self.unlisted), path, self.most)
        self._searched += [inner for file in files for inner in self._unpacked(file)]
        if filenames.is_folder_of_one_rank(path):
            self._folders_of_ranks.append(path)

    def add_surroundings(self) -> None:
        """Look beside named files, into the folders of the other ranks, and through a trainer's whole checkpoint."""
        folders: dict[Location, None] = {}
        for parent in (*(path.parent for path in self._named), *self._folders_of_ranks):
            if parent not in folders:
                folders |= dict.fromkeys(self._folders_like(parent))
        for folder in folders:
            if self._folders.names(folder) is None:
                self._unlisted_nearby.append(folder)
            entries = _limited(self._folders.entries(folder), folder, self.most)
            self._nearby += [path for path in entries if not dcp_folder.is_member(path.name) and not path.is_folder()]
        checkpoints: dict[Location, None] = {}
        for path in (*self._named, *self._searched):
            for _, arrangement, folder in trainers.folders_around(path):
                if arrangement.cuts_rows:
                    checkpoints[folder] = None
        for folder in checkpoints:
            self._nearby += _limited(self._walk(folder, self._unlisted_nearby), folder, self.most)

    def listing(self, source: Location) -> Listing:
        lists = [self._named, self._searched, self._nearby]
        members = {path: self._members(path) for paths in lists for path in paths if _is_index(path)}
        index_of = {member.absolute(): index for index, files in members.items() for member in files}
        seen: set[Location] = set()
        named, searched, nearby = (_each_once(paths, index_of, seen) for paths in lists)
        unlisted = [folder for folder in self.unlisted if folder.name != assumptions.SYSTEM_FOLDER]
        return Listing(source, named, searched, nearby, self._folders, unlisted, self._unlisted_nearby, members)

    def _walk(self, top: Location, unlisted: list[Location]) -> Iterator[Location]:
        """Yield every file below a folder. Folders that cannot be listed are added to `unlisted`."""
        pending, visited = [top], set()
        while pending:
            folder = pending.pop()
            if (real := folder.resolved()) in visited:
                continue
            visited.add(real)
            if self._folders.names(folder) is None:
                unlisted.append(folder)
            entries = self._folders.entries(folder)
            if any(dcp_folder.is_member(path.name) for path in entries):
                yield self._dcp_index(folder)
            subfolders = []
            for path in (path for path in entries if not dcp_folder.is_member(path.name)):
                kind = path.kind()
                if kind is Kind.FOLDER or (kind is None and filenames.is_folder_of_one_rank(path)):  # a broken link
                    subfolders.append(path)
                else:
                    yield path
            # Links come last, so that a folder is known by its own name.
            pending += sorted(subfolders, key=lambda path: (path.is_link(), path.name), reverse=True)

    def _unpacked(self, path: Location) -> list[Location]:
        """The file itself, or the files in a run's tar archive. A damaged one counts as a folder without a list."""
        if not self._is_whole_run or path.suffix.lower() != ".tar":
            return [path]
        try:
            inside = through_archive(path)
        except CheckpointError:
            self.unlisted.append(path)
            return []
        return [path] if inside.store is path.store else _limited(self._walk(inside, self.unlisted), path, self.most)

    def _folders_like(self, folder: Location) -> list[Location]:
        """The folder, and those whose names differ from it only in numbers: each rank may have had its own."""
        absolute = folder.absolute()
        pattern = filenames.without_numbers(absolute.name)
        if "0" not in pattern:
            return [folder]
        above = folder.parent if folder.name == absolute.name else absolute.parent
        if self._folders.names(above) is None and filenames.is_folder_of_one_rank(folder):
            self._unlisted_nearby.append(above)
        others = [path for path in self._folders.entries(above) if filenames.without_numbers(path.name) == pattern]
        return [folder, *(path for path in others if path.name != absolute.name and not path.is_file())]

    def _dcp_index(self, folder: Location) -> Location:
        """The file that stands for a dcp folder. As in torch, the common index goes before those of the ranks."""
        indexes = sorted(filter(dcp_folder.is_index, self._folders.names(folder) or ()))
        return folder / (indexes[0] if indexes else dcp_folder.METADATA_NAME)

    def _members(self, index: Location) -> tuple[Location, ...]:
        """The files that are read through an index."""
        names = self._folders.names(index.parent) or []
        if dcp_folder.is_index(index.name):
            return tuple(index.with_name(name) for name in names if dcp_folder.is_member(name) and name != index.name)
        with contextlib.suppress(CheckpointError):
            return tuple(dict.fromkeys(safetensors_file.indexed_files(SourceFile(index)).values()))
        # A damaged index still stands for the files that are named after it, and is refused when it is read.
        stem, suffix = os.path.splitext(index.name.removesuffix(safetensors_file.INDEX_SUFFIX))
        numbered = re.compile(f"{re.escape(stem)}-[0-9]+-of-[0-9]+{re.escape(suffix)}")
        return tuple(index.with_name(name) for name in names if numbered.fullmatch(name))


def cannot_be_listed(folder: Location) -> CheckpointError:
    """The refusal for an entry of `Listing.unlisted`."""
    try:
        through_archive(folder)
    except CheckpointError as error:
        return error
    return CheckpointError("cannot be listed", file=folder, advice="Check the folder's permissions.")


def _is_index(path: Location) -> bool:
    return dcp_folder.is_index(path.name) or path.name.endswith(safetensors_file.INDEX_SUFFIX)


def _is_leftover(name: str) -> bool:
    return name.lower().endswith(assumptions.LEFTOVER_SUFFIXES)


def _matches(source: Location, most: int) -> list[Location]:
    """The paths that a source stands for: itself, or the matches of a glob."""
    if source.is_file():
        return [source]
    source = through_archive(source)
    if source.exists():
        return [source]
    if not GLOB_SIGN.search(str(source.path)):
        raise MissingError("does not exist", file=source, advice=NAME_A_SOURCE)
    matches = _limited(source.glob(), source, most) or _limited(_matches_in_archives(source), source, most)
    if not matches:
        raise MissingError("matches no file", file=source, advice=NAME_A_SOURCE)
    return sorted(matches)


def _matches_in_archives(pattern: Location) -> Iterator[Location]:
    """The matches of a pattern that leads through archives, such as `*.tar/step_1`."""
    for above in reversed(pattern.path.parents):
        if above.suffix.lower() == ".tar":
            for archive in Location(pattern.store, above).glob():
                inside = through_archive(archive / pattern.path.relative_to(above).as_posix())
                yield from [inside] if inside.exists() else inside.glob()
            return


def _limited(paths: Iterable[Location], source: Location, most: int) -> list[Location]:
    """Make a list of the paths, and refuse as soon as they are more than `most`."""
    kept = []
    for path in paths:
        kept.append(path)
        if len(kept) > most:
            advice = "Name the checkpoint's own folder."
            raise UnsupportedError(f"is past the limit of {most:,} files", file=source, advice=advice)
    return kept


def _each_once(paths: list[Location], index_of: dict[Location, Location], seen: set[Location]) -> list[Location]:
    """The paths that are not in `seen` yet, with an index in place of its members."""
    kept = []
    for path in paths:
        path = index_of.get(path.absolute(), path)
        if path.absolute() not in seen:
            seen.add(path.absolute())
            kept.append(path)
    return kept
