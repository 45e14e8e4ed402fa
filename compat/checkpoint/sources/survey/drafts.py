"""Every set of weights in a listing. Each is the beginning of a save."""

from dataclasses import dataclass, replace

from compat.checkpoint import trainers
from compat.checkpoint.options import Reading
from compat.checkpoint.sources.saved.opened_files import OpenedFiles
from compat.checkpoint.sources.survey import filenames
from compat.checkpoint.sources.survey.file_sets import split_into_sets
from compat.checkpoint.sources.survey.filenames import Name
from compat.checkpoint.sources.survey.listing import Listing
from compat.checkpoint.sources.survey.series import Holds, Sampler, Series, listed_shards
from compat.checkpoint.sources.survey.trainer_folders import TrainerFolder, find_trainer_folder
from compat.checkpoint.sources.survey.weight_sets import Draft, drafts_of
from compat.checkpoint.stores import Location
from compat.checkpoint.stores.store import UnreachableError, by_store

_COMPANIONS = Holds.OPTIMIZER | Holds.METADATA | Holds.STATE


@dataclass
class SortedFiles:
    """A listing's files, sorted by what they hold."""

    sampler: Sampler
    drafts: list[Draft]
    trainers: dict[Draft, TrainerFolder]
    others: list[Series]  # that the user asked for, and that hold no weights
    unopened: list[list[Name]]  # the series that only lie nearby


def sort_files(listing: Listing, reading: Reading, files: OpenedFiles) -> SortedFiles:
    """Open one file of each series, and make a draft of each set of weights."""
    sampler = Sampler(listing, reading, files)
    described, unopened = _describe_all(sampler)
    if indexes := [series for series in described if Holds.LIST_OF_SHARDS in series.holds]:
        sampler = Sampler(_with_listed_shards(sampler, indexes), reading, files)
        described, unopened = _describe_all(sampler)
    for store, _ in by_store(listing.everything):
        store.changed_files([])  # it raises a failed request, which was taken for an unreadable file
    with_weights = _with_weights(described)
    drafts = [draft for series in with_weights for draft in drafts_of(series, sampler)]
    drafts = _without_links(_with_experts_joined(drafts, unopened))
    trainer_folders = _trainer_folders(drafts, listing)
    accounted_for = {path for folder in trainer_folders.values() for path in folder.other_files(listing.folders)}
    drafts = [draft for draft in drafts if draft.weights.paths[0] not in accounted_for]
    taken = set(with_weights)
    return SortedFiles(
        sampler, drafts, trainer_folders, [series for series in described if series not in taken], unopened
    )


def _trainer_folders(drafts: list[Draft], listing: Listing) -> dict[Draft, TrainerFolder]:
    """The drafts that a known trainer wrote.

    A trainer that is known by the name of its weights alone keeps its optimizer state in other files. So a file of
    that name with such state in it is some script's.
    """
    trainer_folders = {}
    for draft in drafts:
        folder = find_trainer_folder(draft.weights, listing.folders)
        if folder is not None and (folder.arrangement.mark is not None or Holds.OPTIMIZER not in draft.series.holds):
            trainer_folders[draft] = folder
    return trainer_folders


def _describe_all(sampler: Sampler) -> tuple[list[Series], list[list[Name]]]:
    """Describe the series that the user asked for. The second list has those that only lie nearby."""
    described, unopened = [], []
    for names in filenames.group_by_series(sampler.listing.everything):
        places = filenames.by_place(names)
        unopened += [place for place in places if not sampler.wants(place)]
        wanted = [sampler.describe(place) for place in places if sampler.wants(place)]
        readable = next((series for series in wanted if series.sample is not None), None)
        for series in wanted:
            if series.sample is None and readable is not None:  # a damaged save held what the others hold
                series = replace(readable, names=series.names)
            elif isinstance(series.error, UnreachableError):
                raise series.error
            described.append(series)
    return described, unopened


def _with_listed_shards(sampler: Sampler, indexes: list[Series]) -> Listing:
    """Put the shards in the place of a file that only lists them, whether they are there or not."""
    shards_of = {}
    for series in indexes:
        for name in series.names:
            if name.path in sampler.wanted and (shards := listed_shards(sampler.opened(name.path))):
                shards_of[name.path] = shards
    seen: set[Location] = set()

    def expanded(files: list[Location]) -> list[Location]:
        paths = []
        for file in files:
            for path in shards_of.get(file, [file]):
                if path.absolute() not in seen:
                    seen.add(path.absolute())
                    paths.append(path)
        return paths

    listing = sampler.listing
    return replace(
        listing, named=expanded(listing.named), searched=expanded(listing.searched), nearby=expanded(listing.nearby)
    )


def _with_weights(described: list[Series]) -> list[Series]:
    """The series that may hold the model.

    A dict of tensors counts only where nothing is surely a model. What cannot be read may be one.
    """
    holding = [series for series in described if series.holds & (Holds.MODEL | Holds.TENSORS)]
    holding = [series for series in holding if Holds.CHOSEN_KEY in series.holds] or holding
    holding = [series for series in holding if Holds.MODEL in series.holds] or holding
    if any(Holds.MODEL not in series.holds and not series.holds & _COMPANIONS for series in holding):
        holding = [series for series in holding if not series.holds & _COMPANIONS]
    unreadable = [series for series in described if series.holds in (Holds.DAMAGE, Holds.DOUBT)]
    return holding + unreadable


def _with_experts_joined(drafts: list[Draft], unopened: list[list[Name]]) -> list[Draft]:
    """The files of each rank's experts and those of what the ranks share are one save, whichever was named."""
    nearby = [file_set for names in unopened for file_set in split_into_sets(names)]
    by_first_file = {file_set.paths[0]: file_set for file_set in (*nearby, *(draft.weights for draft in drafts))}
    experts_of = {trainers.shared_file(path): file_set for path, file_set in by_first_file.items()}
    joined: dict[Location, Draft] = {}
    for draft in drafts:
        first_file = draft.weights.paths[0]
        shared = by_first_file.get(trainers.shared_file(first_file) or first_file, draft.weights)
        if (experts := experts_of.get(shared.paths[0])) is not None:
            draft = Draft(shared, draft.series, experts)
        joined.setdefault(draft.weights.paths[0], draft)
    return list(joined.values())


def _without_links(drafts: list[Draft]) -> list[Draft]:
    """A save counts once, under its own name, when `last.ckpt` is a link to it."""
    distinct: dict[tuple[Location, ...], Draft] = {}
    for draft in sorted(drafts, key=lambda draft: draft.weights.paths[0].is_link()):
        distinct.setdefault(tuple(path.resolved() for path in draft.weights.paths), draft)
    return list(distinct.values())
