"""Group a run's files into saves. Each is then read, and checked, as if its files were alone in a folder."""

from compat.checkpoint import assumptions, frameworks
from compat.checkpoint.contents import Findings
from compat.checkpoint.errors import listing
from compat.checkpoint.options import Reading
from compat.checkpoint.sources.discovery import filenames
from compat.checkpoint.sources.discovery.filenames import FileSet
from compat.checkpoint.sources.discovery.runs.matching import Matcher
from compat.checkpoint.sources.discovery.runs.save import Save
from compat.checkpoint.sources.discovery.runs.survey import Holds, Surveyed, listed_shards, survey
from compat.checkpoint.sources.discovery.search import Found, is_unreadable_index
from compat.checkpoint.stores import Location

_COMPANIONS = (Holds.OPTIMIZER, Holds.LAYOUT, Holds.SIDE_STATE)


def saves_in(found: Found, reading: Reading, findings: Findings) -> list[Save]:
    """The saves that have a named or a searched file. `reading.model` is a `PlainModel` or None."""
    everything = filenames.group_by_series([*found.named, *found.searched, *found.nearby])
    surveyed = [survey(names, reading) for names in everything]
    saves = [Save(own) for series in _with_weights(surveyed) for own in series.sets]
    unreadable = [series for series in surveyed if series.holds is Holds.UNREADABLE]
    saves += [Save(own) for series in unreadable if not _is_optimizer_by_name(series) for own in series.sets]
    saves = _with_indexes(_with_damaged_indexes_joined(_with_experts_joined(saves)), surveyed)
    matcher = Matcher(saves)
    for series in surveyed:
        if series.holds in _COMPANIONS or (series.holds is Holds.UNREADABLE and _is_optimizer_by_name(series)):
            saves += matcher.attach(series)
    wanted = {*found.named, *found.searched}
    used = {path for save in saves for path in save.paths}
    optimizers = (name.path for series in surveyed if series.holds is Holds.OPTIMIZER for name in series.names)
    if unused := [path for path in optimizers if path in wanted and path not in used and not reading.weights_only]:
        findings.notice(
            f"The names do not say which checkpoint the optimizer state in {listing(unused)} belongs to, so it is left "
            "out. To convert it, name that file and the weights as two sources, without --all."
        )
    return _without_links([save for save in saves if not wanted.isdisjoint([save.index, *save.paths])])


def _is_optimizer_by_name(series: Surveyed) -> bool:
    return bool(assumptions.OPTIMIZER_FILE.search(series.names[0].path.name))


def _with_weights(surveyed: list[Surveyed]) -> list[Surveyed]:
    """As in one checkpoint's folder, a dict of tensors counts only where nothing is surely a model."""
    holding = [series for series in surveyed if series.holds in (Holds.MODEL, Holds.TENSORS)]
    holding = [series for series in holding if series.has_key] or holding
    return [series for series in holding if series.holds is Holds.MODEL] or holding


def _with_experts_joined(saves: list[Save]) -> list[Save]:
    """The files of each rank's experts take in those of what the ranks share."""
    by_path = {path: save for save in saves for path in save.main.paths}
    joined = set()
    for save in saves:
        for shared in {by_path.get(path) for path in filter(None, map(frameworks.main_file, save.main.paths))}:
            if shared is not None and shared is not save:
                save.others.append(shared.main)
                joined.add(shared)
    return [save for save in saves if save not in joined]


def _with_damaged_indexes_joined(saves: list[Save]) -> list[Save]:
    """An unreadable index could not take in its files, such as model-00001-of-00002.safetensors."""
    by_folder = {save.main.paths[0].parent: save for save in saves if is_unreadable_index(save.main.paths[0])}
    kept = []
    for save in saves:
        index = by_folder.get(save.main.paths[0].parent)
        if index is not None and index is not save and save.main.total(save.main.rank_at):
            index.others.append(save.main)
        else:
            kept.append(save)
    return kept


def _with_indexes(saves: list[Save], surveyed: list[Surveyed]) -> list[Save]:
    """A list of shards shows which of them are missing, even if all are."""
    by_path = {path.resolved(): save for save in saves for path in save.main.paths}
    names = [name for series in surveyed if series.holds is Holds.LIST_OF_SHARDS for name in series.names]
    for name in sorted(names, key=lambda name: name.path.is_link()):
        listed = [path.resolved() for path in listed_shards(name.path)]
        save = next((by_path[path] for path in listed if path in by_path), None)
        if save is None:
            save = Save(FileSet([name]))
            by_path |= dict.fromkeys(listed, save)
            saves.append(save)
        save.index = save.index or name.path
    return saves


def _without_links(saves: list[Save]) -> list[Save]:
    """A save counts once, under its own name, when `last.ckpt` is a link to it."""
    distinct: dict[tuple[Location, ...], Save] = {}
    for save in sorted(saves, key=lambda save: save.main.paths[0].is_link()):
        distinct.setdefault(tuple(path.resolved() for path in save.main.paths), save)
    return list(distinct.values())
