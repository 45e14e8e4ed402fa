"""Which save the files without weights belong to: optimizer state, shard metadata, schedulers and counters.

A trainer's record decides. Otherwise a file goes with the weights that are named like it, or else with the only weights
around. One save and a whole run follow the same rules, so a save gets the same files alone as among others.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from compat.checkpoint.containers.objects import as_dict
from compat.checkpoint.errors import AmbiguousError, CheckpointError, MismatchError, listing
from compat.checkpoint.options import option
from compat.checkpoint.policy import assumptions
from compat.checkpoint.sources.save import Companion, SavedFiles
from compat.checkpoint.sources.survey import filenames
from compat.checkpoint.sources.survey.drafts import SortedFiles
from compat.checkpoint.sources.survey.file_sets import FileSet, Identity, split_into_sets
from compat.checkpoint.sources.survey.filenames import Name, Role
from compat.checkpoint.sources.survey.series import Holds, Series
from compat.checkpoint.sources.survey.trainer_folders import TrainerFolder
from compat.checkpoint.sources.survey.weight_sets import Draft
from compat.checkpoint.stores import Location
from compat.checkpoint.stores.store import UnreachableError

_MOST_LISTED = 12
_KINDS = Holds.OPTIMIZER | Holds.METADATA | Holds.STATE


class _Candidate(NamedTuple):
    """Files that may belong to a save."""

    files: FileSet
    series: Series


class Companions:
    """Finds the optimizer state, the metadata and the counters of each of `drafts`.

    First each set of files is offered to the drafts that it may belong to. Then `optimizer`, `metadata` and `state`
    choose among one draft's candidates. The work grows with the number of files, and not with its square.
    """

    def __init__(self, sorted_files: SortedFiles, drafts: list[Draft]) -> None:
        self._sampler, self._trainers, self._folders = (
            sorted_files.sampler,
            sorted_files.trainers,
            sorted_files.sampler.listing.folders,
        )
        self._drafts = drafts
        self._below: dict[Location, list[Draft]] = defaultdict(list)
        self._by_identity: dict[Identity, list[Draft]] = defaultdict(list)
        self._by_numbers: dict[tuple[Location, tuple[str, ...]], list[Draft]] = defaultdict(list)
        for draft in drafts:
            weights, identity = draft.siblings, draft.siblings.identity()
            self._by_identity[identity].append(draft)
            self._by_numbers[weights.folder, identity.numbers].append(draft)
            for above in weights.folder.upwards():
                self._below[above].append(draft)
        self._candidates: dict[Draft, list[_Candidate]] = defaultdict(list)
        self._optimizers_by_name: dict[Location, list[Location]] = defaultdict(list)  # in each folder
        for path in self._sampler.listing.everything:
            if assumptions.OPTIMIZER_FILE.search(path.name) and path.suffix not in (".py", ".json"):
                self._optimizers_by_name[path.parent].append(path)
        for series in sorted_files.others:
            if series.holds & _KINDS:
                self._offer(series)
        for names in sorted_files.unopened:
            self._offer_nearby(names)

    def _offer(self, series: Series) -> None:
        """Files in a folder with only one save below it are that save's candidates. The others go by their names."""
        by_owner: dict[Draft | None, list[Name]] = defaultdict(list)
        for name in series.names:
            around = self._around(name.path.parent)
            by_owner[around[0] if len(around) == 1 else None].append(name)
        for owner, names in by_owner.items():
            if owner is not None:
                self._candidates[owner] += [_Candidate(files, series) for files in self._sets_for(owner, names)]
                continue
            for files, drafts in self._by_name(names):
                for draft in drafts or self._sharing(files, series):
                    self._candidates[draft].append(_Candidate(files, series))

    def _offer_nearby(self, names: list[Name]) -> None:
        """A named shard brings in the files that are named like it. Those are opened only now."""
        for files, drafts in self._by_name(names):
            if drafts := [draft for draft in drafts if self._takes_nearby_files(draft)]:
                series = self._sampler.describe(files.names)
                if isinstance(series.error, UnreachableError):
                    raise series.error
                if series.holds == Holds.DAMAGE and files.paths != (drafts[0].experts or drafts[0].siblings).paths:
                    series.holds |= Holds.OPTIMIZER  # nothing says what it held, and that would be the greatest loss
                if Holds.MODEL not in series.holds:
                    for draft in drafts:
                        self._candidates[draft].append(_Candidate(files, series))

    def _takes_nearby_files(self, draft: Draft) -> bool:
        weights = draft.siblings
        return len(weights) > 1 and not self._sampler.named.isdisjoint(weights.paths)

    def _around(self, folder: Location) -> list[Draft]:
        """The saves below the nearest folder that has any."""
        return next((self._below[above] for above in folder.absolute().upwards() if above in self._below), self._drafts)

    def _sets_for(self, draft: Draft, names: list[Name]) -> list[FileSet]:
        """A bare number is the rank if the weights' names do not need it to say which checkpoint they are."""
        sets, weights = split_into_sets(names), draft.siblings
        if sets[0].rank_at is None and len(sets[0].identity(weights).numbers) > len(weights.identity(sets[0]).numbers):
            sets = split_into_sets(names, _bare_rank(names))
        return self._sampler.narrowed(sets) or [files for files in sets if files.is_named_like(weights)]

    def _by_name(self, names: list[Name]) -> Iterator[tuple[FileSet, list[Draft]]]:
        """Each set with the saves that are named like it. In files that fit none, a bare number may be the rank."""
        left = []
        for files in split_into_sets(names):
            if (drafts := self._named_like(files)) or files.rank_at is not None:
                yield files, drafts
            else:
                left += files.names
        if not left:
            return
        for files in split_into_sets(left, _bare_rank(left)):
            drafts = [draft for draft in self._named_like(files) if files.first_rank == 0 or len(draft.siblings) > 1]
            yield files, drafts

    def _named_like(self, files: FileSet) -> list[Draft]:
        """The saves whose weights are named like these files. Those in the same folder go first."""
        identity = files.identity()
        exact = self._by_identity.get(identity, [])
        exact_beside = [draft for draft in exact if draft.siblings.folder == files.folder]
        beside = self._by_numbers.get((files.folder, identity.numbers), [])
        for drafts in (exact_beside, beside, exact):
            if alike := [draft for draft in drafts if files.is_named_like(draft.siblings)]:
                return alike
        return []

    def _sharing(self, files: FileSet, series: Series) -> list[Draft]:
        """Shard metadata does not change during a run, so all saves below its folder may share it."""
        if Holds.METADATA not in series.holds or Holds.OPTIMIZER in series.holds:
            return []
        below = self._below.get(files.folder, [])
        return [draft for draft in below if not files.identity(draft.siblings).numbers]

    def optimizer(self, draft: Draft) -> Companion:
        """The files of a save's optimizer state. Those that the user named go before the trainer's."""
        trainer_folder, candidates = self._trainers.get(draft), self._of_kind(draft, Holds.OPTIMIZER)
        advice = f"Name the file that does as a second source, or pass {option('weights_only')}."
        if trainer_folder is not None and not any(map(self._is_named, candidates)):
            sets = self._of_trainer(draft, trainer_folder.arrangement.optimizer)
            if len(sets) == 1:
                return self._of_this_save(sets[0], draft, trainer_folder, advice)
        companion = self._one_of(candidates, draft.siblings, "optimizer state", advice)
        if (
            trainer_folder is not None
            and companion.files
            and self._is_of_another_save(companion.files.paths[0], draft, trainer_folder)
        ):
            cause = f"is of another save than {draft.weights.paths[0]}"
            advice = f"Name the weights of its own save, or pass {option('weights_only')}."
            return Companion(is_named=True, refusal=MismatchError(cause, file=companion.files.paths[0], advice=advice))
        return self._with_note_of_absence(companion, draft)

    def _with_note_of_absence(self, companion: Companion, draft: Draft) -> Companion:
        """Name the files that may hold optimizer state, in case the save ends up without any."""
        weights_paths = set(draft.siblings.paths)
        around = self._optimizers_by_name.get(draft.weights.paths[0].parent, [])
        left_out = [path for path in around[: _MOST_LISTED + len(weights_paths)] if path not in weights_paths]
        left_out += [
            candidate.paths[0] for candidate, series in self._candidates[draft] if Holds.OPTIMIZER in series.holds
        ]
        if not left_out:
            return companion
        files = listing(dict.fromkeys(left_out))
        return replace(
            companion,
            absence=f"No optimizer state is converted. If it is in {files}, name that file as a second source.",
        )

    def _of_this_save(self, optimizer: FileSet, draft: Draft, trainer_folder: TrainerFolder, advice: str) -> Companion:
        """Take the file in which a trainer keeps its optimizer, unless it is another save's or model's."""
        if self._is_of_another_save(optimizer.paths[0], draft, trainer_folder):
            return Companion(absence=f"{optimizer} is of another save, so no optimizer state is converted.")
        models = trainer_folder.files(trainer_folder.arrangement.further_models, self._folders)
        optimizers = trainer_folder.files(trainer_folder.arrangement.further_optimizers, self._folders)
        if len(models) != len(optimizers):
            cause = (
                f"is one of {len(models) + 1} models with {len(optimizers) + 1} optimizers, and nothing says which "
                f"belongs to it"
            )
            return Companion(refusal=AmbiguousError(cause, file=draft.weights.paths[0], advice=advice))
        assumed = f"The first of several optimizers, {optimizer}, is taken to be the first model's." if models else None
        return Companion(optimizer.frozen(), assumed=assumed)

    def _is_of_another_save(self, optimizer: Location, draft: Draft, trainer_folder: TrainerFolder) -> bool:
        is_of_save = trainer_folder.arrangement.is_of_save
        if is_of_save is None or (envelope := self._sampler.opened(optimizer)) is None:
            return False
        return not is_of_save(as_dict(envelope.tree) or {}, trainer_folder.step_of(draft.weights))

    def metadata(self, draft: Draft) -> Companion:
        advice = "Name the file that does as a second source."
        return self._one_of(self._of_kind(draft, Holds.METADATA), draft.siblings, "metadata", advice)

    def state(self, draft: Draft, optimizer: Companion) -> dict[str, SavedFiles]:
        """Schedulers and counters, by their key in `extra`. A file with keys of its own has its name in brackets."""
        state: dict[str, FileSet] = {}
        if (trainer_folder := self._trainers.get(draft)) is not None:
            for key, pattern in trainer_folder.arrangement.state.items():
                if sets := self._of_trainer(draft, pattern):
                    state[key] = sets[0]
        taken = {path for files in state.values() for path in files.paths}
        weights, optimizer_paths = draft.siblings, optimizer.files.paths if optimizer.files else []
        namesakes = [weights, *(files for files, _ in self._candidates[draft] if files.paths[0] in optimizer_paths)]
        for candidate in self._of_kind(draft, Holds.STATE):
            files = candidate.files
            is_alike = any(map(files.is_named_like, namesakes))
            is_named = self._is_named(candidate)
            is_asked_for = is_named and not files.identity(weights).contradicts(weights.identity(files))
            if (is_alike or is_asked_for) and taken.isdisjoint(files.paths):
                role = assumptions.SIDE_FILE.match(files.paths[0].name)
                state.setdefault(role[0].lower() if role else f"({files.paths[0].name})", files)
        return {key: files.frozen() for key, files in state.items()}

    def _of_trainer(self, draft: Draft, pattern: str | None) -> list[FileSet]:
        """A named file with whole weights gets only what the user asked for. All else brings in the whole folder."""
        sets = self._trainers[draft].sets(pattern, self._folders)
        return [files for files in sets if draft.named is None or self._sampler.wants(files.names)]

    def _of_kind(self, draft: Draft, kind: Holds) -> list[_Candidate]:
        """A save's candidates of one kind.

        Files of another step in a folder of their own are what is left of another save, and do not count.
        """
        weights, kept = draft.siblings, []
        for candidate in self._candidates[draft]:
            files = candidate.files
            identity = files.identity(weights)
            # The last save at the top of a run has no number.
            if draft in self._trainers or filenames.is_folder_of_one_step(files.folder):
                has_other_step = bool(identity.numbers) and not files.is_named_like(weights)
            else:
                has_other_step = identity.has_other_numbers(weights.identity(files))
            is_elsewhere = files.folder != weights.folder and has_other_step
            if kind in candidate.series.holds and (self._is_named(candidate) or not is_elsewhere):
                kept.append(candidate)
        return kept

    def _is_named(self, candidate: _Candidate) -> bool:
        return not self._sampler.named.isdisjoint(candidate.files.paths)

    def _one_of(self, candidates: list[_Candidate], weights: FileSet, what: str, advice: str) -> Companion:
        """Choose the set that the user named, or that is named like the weights, or else the only one."""
        named = list(filter(self._is_named, candidates))
        sets = [candidate.files for candidate in named or candidates]
        alike = [files for files in sets if files.is_named_like(weights)]
        alike = [files for files in alike if files.identity(weights) == weights.identity(files)] or alike
        if not sets:
            return Companion()
        if len(alike) == 1 or len(named) == 1:
            return Companion((alike or sets)[0].frozen(), bool(named))
        if len(sets) == 1 and not sets[0].identity(weights).contradicts(weights.identity(sets[0])):
            return Companion(sets[0].frozen(), assumed=f"The {what} is taken from {sets[0]}, the only one around.")
        refusal: CheckpointError = AmbiguousError(
            f"the names do not say which {what} belongs to it:",
            file=weights.paths[0],
            details=map(str, sets),
            most_shown=_MOST_LISTED,
            advice=advice,
        )
        damage = (series.error for _, series in candidates if Holds.DAMAGE in series.holds and series.error)
        return Companion(is_named=bool(named), refusal=next(damage, refusal))


def _bare_rank(names: list[Name]) -> int | None:
    """Where two numbers could be the rank, it is the last. A wrong choice gives sets that no weights are named like."""
    try:
        return filenames.unlabelled_rank(names)
    except AmbiguousError:
        return max(at for at in filenames.varying(names) if names[0].roles[at] in (Role.UNLABELLED, Role.NODE))
