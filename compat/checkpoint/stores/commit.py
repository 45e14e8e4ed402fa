"""The commit of an output into a folder that stays. It touches the output's files, those that it replaces, and no more.

An output whose data files have new names, as a dcp folder's have, changes in one step: when its index is replaced.
Any other takes several. The old files are set aside, the one that readers open first before the others, and then the
new ones come in, that one last. So a reader finds the old output, the new one, or none. The steps are written down
first, which keeps other runs out, and lets the next run undo them after a kill.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from compat.checkpoint.errors import CheckpointError, DestinationError, listing
from compat.checkpoint.stores.stage import HOME_INSIDE, NEW, OLD, Manifest, Stage
from compat.checkpoint.stores.store import Kind, Location

CHANGES = "changes.json"


class Changes(NamedTuple):
    """The steps of one commit, as names in the destination's folder."""

    set_aside: Sequence[str]
    published: Sequence[str]
    deleted: Sequence[str]  # once the new output is whole
    # The size and version of each old and each new file. A name alone does not tell the two apart, nor a later file.
    old_marks: Mapping[str, str] = {}
    new_marks: Mapping[str, str] = {}


def _marks(folder: Location, names: Iterable[str]) -> dict[str, str]:
    """Of those files that are there. A rename keeps a mark."""
    marks = {}
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            status = (folder / name).status()
            marks[name] = f"{status.size} {status.version}"
    return marks


def names_in(folder: Location) -> list[str]:
    """What a folder holds now. One that is not there holds nothing, and any other failure is raised."""
    folder.store.forget()
    try:
        return folder.names() if folder.status().kind is Kind.FOLDER else []
    except (FileNotFoundError, NotADirectoryError):
        return []


def standing_names(stage: Stage) -> list[str]:
    """The names in the destination's folder, without the files of runs that have not ended."""
    names = names_in(stage.target)
    runs = {stage.scratch.name, *(run.name for run in stage.other_runs())}  # a run is there before its files are
    return [name for name in names if name != HOME_INSIDE and runs.isdisjoint(re.findall("[0-9]+", name))]


def replaced_names(stage: Stage, manifest: Manifest) -> list[str]:
    """The files that this output would replace now. Refuses a destination that it may not have."""
    standing = standing_names(stage)
    if standing:
        stage.claim.require_free()
    return manifest.replaced(standing)


def commit_in_place(stage: Stage, manifest: Manifest) -> None:
    old = replaced_names(stage, manifest)
    *data_names, index = manifest.names
    if not manifest.is_numbered or not set(old).isdisjoint(data_names):
        _commit_in_steps(stage, manifest, old, Changes(set_aside=old, published=manifest.names, deleted=[]))
    elif old and index not in old:  # another format's files, which are still a checkpoint beside the new one
        _commit_in_steps(stage, manifest, old, Changes(set_aside=[], published=manifest.names, deleted=old))
    else:
        _switch_index(stage, data_names, index)
        _delete(stage, [name for name in old if name != index])


def _switch_index(stage: Stage, data_names: Sequence[str], index: str) -> None:
    try:
        for name in (*data_names, index):
            stage.publish(name)
    except BaseException:
        with contextlib.suppress(CheckpointError, OSError):  # where the store cannot tell, the data may be in use
            if not stage.is_published(index):
                _delete(stage, data_names)
        raise


def _commit_in_steps(stage: Stage, manifest: Manifest, old: list[str], changes: Changes) -> None:
    begun: list[str] = []
    if stage.recovers:
        changes = changes._replace(old_marks=_marks(stage.target, old), new_marks=_marks(stage.staged, manifest.names))
    try:
        stage.put(stage.scratch / CHANGES, json.dumps(changes._asdict()).encode())
        require_no_commit_under_way(stage)  # after ours is there, so two runs cannot both miss the other's
        if replaced_names(stage, manifest) != old:
            raise DestinationError("was changed by another run meanwhile", advice="Run this again.")
        for name in changes.set_aside:
            stage.move(stage.target / name, stage.scratch / OLD / name)
        for name in changes.published:
            begun.append(name)
            stage.publish(name)
    except BaseException as error:
        try:
            _undo(stage, stage.scratch, changes, begun)
        except (CheckpointError, OSError):
            if isinstance(error, CheckpointError | OSError):
                reason = error.cause if isinstance(error, CheckpointError) else error.strerror
                cause = f"was left incomplete, because its commit failed and could not be undone ({reason})"
                raise DestinationError(cause, advice=_how_to_clear(stage, stage.scratch, changes)) from error
        raise
    is_clean = False
    try:
        is_clean = _delete(stage, changes.deleted)
    finally:
        if is_clean or not stage.recovers:  # or the next run deletes the rest
            stage.remove(stage.scratch / CHANGES)


def _undo(stage: Stage, run: Location, changes: Changes, published: Sequence[str]) -> None:
    for name in reversed(published):
        stage.remove(stage.target / name)
    set_aside, present = set(names_in(run / OLD)), set(names_in(stage.target))
    for name in reversed(changes.set_aside):
        if name in set_aside and name not in present:
            stage.move(run / OLD / name, stage.target / name)
    stage.remove(run / CHANGES)


def _delete(stage: Stage, names: Sequence[str]) -> bool:
    """Tell whether all are gone."""
    stuck = []
    for name in names:
        try:
            stage.remove(stage.target / name)
        except (CheckpointError, OSError):
            stuck.append(name)
    if stuck:
        stage.notices.append(f"Could not delete {listing(stuck, None)}, which no checkpoint here needs.")
    return not stuck


def is_committing(run: Location) -> bool:
    """Whether a run is between the first step of its commit and the last, or stopped there."""
    return CHANGES in names_in(run)


def _changes_of(run: Location) -> Changes:
    """What a run wrote down. It has changed nothing if that is cut short."""
    file = run / CHANGES
    data = bytearray(file.status().size)
    with file.store.open(file.path) as reader:
        reader.read_into(0, memoryview(data))
    try:
        changes = Changes(**json.loads(data))
        if all((run / name).name == name != ".." for names in changes for name in names):
            return changes._replace(old_marks=dict(changes.old_marks), new_marks=dict(changes.new_marks))
    except (TypeError, ValueError):
        pass
    return Changes([], [], [])


def finish_or_undo(stage: Stage, run: Location) -> None:
    """Make the destination whole again after a run that is known to be dead. It touches only files that it knew."""
    if not is_committing(run):
        return
    changes = _changes_of(run)
    marks = _marks(stage.target, [*changes.old_marks, *changes.new_marks])
    published = [name for name in changes.published if name in marks and marks[name] == changes.new_marks.get(name)]
    later = [name for name in marks if name not in published and marks[name] != changes.old_marks.get(name)]
    if set(names_in(run / NEW)).isdisjoint(changes.published):
        _delete(stage, [name for name in changes.deleted if name not in later])
    elif later:
        cause = f"was left incomplete by a run that was killed, and has had {listing(later)} written into it since"
        raise DestinationError(cause, advice=_how_to_clear(stage, run, changes))
    else:
        _undo(stage, run, changes, published)


def require_no_commit_under_way(stage: Stage) -> None:
    for run in stage.other_runs():
        with contextlib.suppress(FileNotFoundError):  # it has just ended
            if is_committing(run):
                advice = f"Wait for it to finish. {_how_to_clear(stage, run, _changes_of(run))}"
                raise DestinationError("is being written by another run, or by one that was killed", advice=advice)


def _how_to_clear(stage: Stage, run: Location, changes: Changes) -> str:
    if changes.set_aside:
        return f"Once no run is left, take what you need of the older output from {run / OLD}, and delete {run}."
    files = listing(changes.published, None)
    return f"Once no run is left, delete {run}, and from {stage.destination} any of these files: {files}."


def notice_other_runs(stage: Stage) -> None:
    """Name what other runs have left, where nothing tells whether they still live."""
    require_no_commit_under_way(stage)
    if runs := stage.other_runs():
        stage.notices.append(
            f"Another run is writing here too, or was killed and left {listing(runs, None)}. There are no locks to "
            f"tell which, so that stays. Delete it once no run is left: the next run clears the rest."
        )
