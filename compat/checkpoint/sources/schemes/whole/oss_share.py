"""One rank's inner state has the keys of consolidated state. It shows itself by covering what the partition gave it."""

import math
from collections.abc import Sequence

from compat.checkpoint.contents.checkpoint import Checkpoint, OptimizerState
from compat.checkpoint.layouts import oss
from compat.checkpoint.layouts.optimizer import Entry, state_fits, state_shape
from compat.checkpoint.sources.saved.saved_optimizer import SavedOptimizer, groups_of
from compat.checkpoint.sources.schemes import parameters
from compat.checkpoint.sources.schemes.matching import Undecided
from compat.checkpoint.sources.schemes.whole.oss_optimizer import uncovered

Grouping = list[list[oss.Parameter]]


def is_one_ranks_share(checkpoint: Checkpoint, saved: SavedOptimizer, is_numbered: bool) -> bool:
    model, held = checkpoint.model, saved.entries
    listed = model.groups if model else None
    lacking = sum(map(len, listed)) - len(held) if listed else uncovered(checkpoint, held)
    if lacking <= 0:
        return False
    if saved.is_one_rank or (is_numbered and model is None):
        return True
    own = OptimizerState(groups_of(saved.plain), []).by_group(held)
    groupings = _groupings(checkpoint)
    # Frozen parameters change the partition. A script that leaves parameters out seldom has these signs.
    has_signs = not all(own) or (any(held) and not all(held) and 2 * lacking >= len(held))
    if not listed and has_signs and _starts_like_a_share(own, groupings):
        return True
    return any(
        _is_share(own, grouping, world_size)
        for grouping in groupings
        if len(grouping) == len(own)
        for world_size in _likely_world_sizes(grouping, held)
    )


def _starts_like_a_share(own: list[list[Entry]], groupings: list[Grouping]) -> bool:
    """Rank 0 always owns the optimizer's first parameter."""
    firsts = {grouping[0][0].shape for grouping in groupings if grouping[0] and len(grouping) <= len(own)}
    return bool(own[0]) and state_shape(own[0][0]) in {None, *firsts}


def _groupings(checkpoint: Checkpoint) -> list[Grouping]:
    model = checkpoint.model
    if model is not None and model.groups is not None:
        return [[[oss.Parameter(*model.parameters[name][:2]) for name in group] for group in model.groups]]
    if model is not None:
        return _usual_groupings([oss.Parameter(*model.parameters[name][:2]) for name in model.owners])
    found = parameters.once_each(parameters.candidates(checkpoint))
    try:
        readings = list(parameters.readings(found))
    except Undecided:
        readings = [found, [found[position] for position in parameters.certain(found)]]
    return [g for reading in readings for g in _usual_groupings([oss.Parameter(c.member.shape) for c in reading])]


def _usual_groupings(everything: list[oss.Parameter]) -> list[Grouping]:
    """One group, or weight decay for matrices only."""
    matrices, vectors = [p for p in everything if len(p.shape) > 1], [p for p in everything if len(p.shape) <= 1]
    return [[everything], [matrices, vectors], [vectors, matrices]]


def _likely_world_sizes(grouping: Grouping, held: Sequence[Entry]) -> list[int]:
    """A share is about the whole divided by the ranks, unless it is one large parameter, as with very many ranks."""
    share = sum(math.prod(shape) for shape in map(state_shape, held) if shape is not None)
    total = sum(math.prod(p.shape) for group in grouping for p in group if p.trainable)
    count = sum(map(len, grouping))
    nearest = total // share if share else count // max(len(held), 1)
    return [*range(max(nearest - 2, 2), min(2 * nearest + 3, nearest + 16)), max(count, 2)]


def _is_share(own: list[list[Entry]], grouping: Grouping, world_size: int) -> bool:
    owners = oss.partition(grouping, world_size)
    shares = [
        [p.shape for p, rank in zip(*pair, strict=True) if not rank] for pair in zip(grouping, owners, strict=True)
    ]
    return all(len(a) == len(b) and all(map(state_fits, a, b)) for a, b in zip(own, shares, strict=True))
