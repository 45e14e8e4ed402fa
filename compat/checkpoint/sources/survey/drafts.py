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
from compat.checkpoint.sources.survey.trainer_folders import TrainerFolder, trainer_folder
from compat.checkpoint.sources.survey.weight_sets import Draft, drafts_of
from compat.checkpoint.stores import Location
from compat.checkpoint.stores.store import UnreachableError, by_store

_COMPANIONS = Holds.OPTIMIZER | Holds.METADATA | Holds.STATE


@dataclass
class Sorted:
    """A listing's files, sorted by what they hold."""

    sampler: Sampler
    drafts: list[Draft]
    trainers: dict[Draft, TrainerFolder]
    others: list[Series]  # that the user asked for, and that hold no weights
    unopened: list[list[Name]]  # the series that only lie nearby


def sort_files(listing: Listing, reading: Reading, files: OpenedFiles) -> Sorted:
    sampler = Sampler(listing, reading, files)
    described, unopened = _describe_all(sampler)
    if indexes := [series for series in described if Holds.LIST_OF_SHARDS in series.holds]:
        sampler = Sampler(_with_listed_shards(sampler, indexes), reading, files)
        described, unopened = _describe_all(sampler)
    for store, _ in by_store(listing.everything):
        store.changed_files([])  # it raises a failed request, which was taken for an unreadable file
    holding = _with_weights(described)
    drafts = [draft for series in holding for draft in drafts_of(series, sampler)]
    drafts = _without_links(_with_experts_joined(drafts, unopened))
    known = _trainer_folders(drafts, listing)
    accounted_for = {path for found in known.values() for path in found.other_files(listing.folders)}
    drafts = [draft for draft in drafts if draft.weights.paths[0] not in accounted_for]
    taken = set(holding)
    return Sorted(sampler, drafts, known, [series for series in described if series not in taken], unopened)


def _trainer_folders(drafts: list[Draft], listing: Listing) -> dict[Draft, TrainerFolder]:
    """The drafts that a known trainer wrote.

    A trainer that is known by the name of its weights alone keeps its optimizer state in other files. So a file of
    that name with such state in it is some script's.
    """
    known = {}
    for draft in drafts:
        folder = trainer_folder(draft.weights, listing.folders)
        if folder is not None and (folder.layout.mark is not None or Holds.OPTIMIZER not in draft.series.holds):
            known[draft] = folder
    return known


def _describe_all(sampler: Sampler) -> tuple[list[Series], list[list[Name]]]:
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
    """A file that only lists shards stands for them, whether they are there or not."""
    listing = sampler.listing
    paths = [name.path for series in indexes for name in series.names if name.path in sampler.wanted]
    listed = {path: shards for path in paths if (shards := listed_shards(sampler.opened(path)))}
    seen: set[Location] = set()
    lists: list[list[Location]] = [[], [], []]
    for kept, paths in zip(lists, (listing.named, listing.searched, listing.nearby), strict=True):
        for path in [shard for file in paths for shard in listed.get(file, [file])]:
            if path.absolute() not in seen:
                seen.add(path.absolute())
                kept.append(path)
    return replace(listing, named=lists[0], searched=lists[1], nearby=lists[2])


def _with_weights(described: list[Series]) -> list[Series]:
    """A dict of tensors counts only where nothing is surely a model. What cannot be read may be one."""
    holding = [series for series in described if series.holds & (Holds.MODEL | Holds.TENSORS)]
    holding = [series for series in holding if Holds.CHOSEN_KEY in series.holds] or holding
    holding = [series for series in holding if Holds.MODEL in series.holds] or holding
    if any(Holds.MODEL not in series.holds and not series.holds & _COMPANIONS for series in holding):
        holding = [series for series in holding if not series.holds & _COMPANIONS]
    unreadable = [series for series in described if series.holds in (Holds.DAMAGE, Holds.DOUBT)]
    return holding + unreadable


def _with_experts_joined(drafts: list[Draft], unopened: list[list[Name]]) -> list[Draft]:
    """The files of each rank's experts and those of what the ranks share are one save, whichever was named."""
    nearby = [found for names in unopened for found in split_into_sets(names)]
    by_first_file = {found.paths[0]: found for found in (*nearby, *(draft.weights for draft in drafts))}
    experts_of = {trainers.shared_file(path): found for path, found in by_first_file.items()}
    joined: dict[Location, Draft] = {}
    for draft in drafts:
        shared = by_first_file.get(
            trainers.shared_file(draft.weights.paths[0]) or draft.weights.paths[0], draft.weights
        )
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
