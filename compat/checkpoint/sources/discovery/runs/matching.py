"""Which save of a run the files without weights belong to."""

import contextlib
from collections import defaultdict

from compat.checkpoint import assumptions
from compat.checkpoint.errors import AmbiguousError
from compat.checkpoint.sources.discovery import filenames
from compat.checkpoint.sources.discovery.catalog import Series
from compat.checkpoint.sources.discovery.filenames import FileSet, Identity, Role
from compat.checkpoint.sources.discovery.runs.save import Save, folder_of, upwards
from compat.checkpoint.sources.discovery.runs.survey import Holds, Surveyed
from compat.checkpoint.stores import Location


def _identity(found: FileSet) -> Identity:
    return found.identity_below(found.paths[0].absolute().path.anchor)


class Matcher:
    """Finds the saves that an optimizer's, a scheduler's or the metadata's files belong to, without a scan of all."""

    def __init__(self, saves: list[Save]) -> None:
        self._named: dict[tuple[Location | None, Identity], list[Save]] = defaultdict(list)  # None for any folder
        self._numbered: dict[tuple[Location, tuple[int, ...]], list[Save]] = defaultdict(list)
        self._below: dict[Location, list[Save]] = defaultdict(list)
        for save in saves:
            folder, identity = folder_of(save.main), _identity(save.main)
            self._named[None, identity].append(save)
            self._named[folder, identity].append(save)
            self._numbered[folder, identity.numbers].append(save)
            for above in upwards(folder):
                self._below[above].append(save)

    def attach(self, series: Surveyed) -> list[Save]:
        """Add each set of a series to its saves. Returns the saves of which only this series is left."""
        left = self._attach_by_name([own for found in series.sets for own in self._by_folder(found)])
        if left and left[0].rank_at is None:
            names = [name for found in left for name in found.names]
            with contextlib.suppress(AmbiguousError):
                rank_at = filenames.unlabelled_rank(names)
                if rank_at is not None and any(name.numbers[rank_at] == 0 for name in names):
                    left = self._attach_by_name(filenames.split_series(names, rank_at))
        left = [found for found in left if not self._attach_by_place(found, series.holds)]
        is_expected = sum(len(found.names) for found in left) < len(series.names)  # the other saves have weights
        if series.holds is Holds.UNREADABLE or (series.holds is Holds.OPTIMIZER and is_expected):
            return [Save(found, has_weights=series.holds is Holds.UNREADABLE) for found in left]
        return []

    def _by_folder(self, found: FileSet) -> list[FileSet]:
        """Folders such as lora_r8 and lora_r16 are no ranks if one has a save of its own."""
        by_folder = defaultdict(list)
        for name in found.names:
            by_folder[name.path.parent].append(name)
        if len(by_folder) == 1 or not any(folder.absolute() in self._below for folder in by_folder):
            return [found]
        return [own for names in by_folder.values() for own in Series(names).sets()]

    def _attach_by_name(self, sets: list[FileSet]) -> list[FileSet]:
        """Returns the sets that no save is named like."""
        left = []
        for found in sets:
            folder, identity = folder_of(found), _identity(found)
            named = self._named.get((None, identity), [])
            beside = self._numbered.get((folder, identity.numbers), [])
            named_beside = self._named.get((folder, identity), [])
            alike = _named_like(found, named_beside) or _named_like(found, beside) or _named_like(found, named)
            for save in alike:
                save.others.append(found)
            if not alike:
                left.append(found)
        return left

    def _attach_by_place(self, found: FileSet, holds: Holds) -> bool:
        """To the only save around. Shard metadata does not change during a run, so several saves may share it."""
        folder = folder_of(found)
        nearest = next((above for above in upwards(folder) if above in self._below), None)
        if nearest is None:
            return False
        saves = self._below[nearest]
        if len(saves) > 1 and (holds is not Holds.LAYOUT or nearest != folder or _identity_in(folder, found).numbers):
            return False
        fitting = [save for save in saves if not _contradict(found, save.main, is_beside=nearest == folder)]
        for save in fitting:
            save.others.append(found)
        return bool(fitting)


def _settings(found: FileSet) -> list[int]:
    """The numbers in a set's folders that an identity leaves out, as in run_ws16."""
    name = filenames.parse_name(folder_of(found))
    return [n for n, role in zip(name.numbers, name.roles, strict=True) if role not in (Role.STEP, Role.UNLABELLED)]


def _named_like(found: FileSet, saves: list[Save]) -> list[Save]:
    role, store = assumptions.SIDE_FILE.match(found.paths[0].name), found.paths[0].store
    near = (s for s in saves if s.main.paths[0].store == store and _settings(s.main) == _settings(found))
    return [save for save in near if found.is_named_like(save.main, role[0] if role else "")]


def _identity_in(folder: Location, found: FileSet) -> Identity:
    return found.identity_below(str(folder.path))


def _contradict(found: FileSet, weights: FileSet, is_beside: bool) -> bool:
    """Beside the only save, odd words are left for the reader to refuse. Another number is another save's."""
    ours, theirs = found.identity(weights), weights.identity(found)
    if is_beside:
        return bool(ours.numbers and theirs.numbers) and ours.numbers != theirs.numbers
    return ours.contradicts(theirs) or ours.numbers != theirs.numbers or _settings(found) != _settings(weights)
