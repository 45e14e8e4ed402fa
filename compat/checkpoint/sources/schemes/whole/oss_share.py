"""Tell one OSS rank's state from consolidated state.

The keys are the same, but a share covers only what the partition gave that rank.
"""

import math
from collections.abc import Sequence

from compat.checkpoint.contents.checkpoint import Checkpoint, OptimizerState
from compat.checkpoint.layouts import oss
from compat.checkpoint.layouts.optimizer import Entry, state_fits, state_shape
from compat.checkpoint.sources.saved.saved_optimizer import SavedOptimizer, groups_of
from compat.checkpoint.sources.schemes import parameters
from compat.checkpoint.sources.schemes.matching import Undecided
from compat.checkpoint.sources.schemes.whole.oss_optimizer import as_oss_parameters, uncovered

Grouping = list[list[oss.Parameter]]


def is_one_ranks_share(checkpoint: Checkpoint, saved: SavedOptimizer, is_numbered: bool) -> bool:
    """Whether the state is one rank's. `is_numbered` says that its file is alone, and has a rank in its name."""
    model, held = checkpoint.model, saved.entries
    listed = model.groups if model else None
    lacking = sum(map(len, listed)) - len(held) if listed else uncovered(checkpoint, held)
    if lacking <= 0:
        return False
    if saved.is_one_rank or (is_numbered and model is None):
        return True
    by_group = OptimizerState(groups_of(saved.plain), []).by_group(held)
    groupings = _groupings(checkpoint)
    # Frozen parameters change the partition. A script that leaves parameters out seldom has these signs.
    has_signs = not all(by_group) or (any(held) and not all(held) and 2 * lacking >= len(held))
    if not listed and has_signs and _starts_like_a_share(by_group, groupings):
        return True
    for grouping in groupings:
        if len(grouping) == len(by_group):
            world_sizes = _likely_world_sizes(grouping, held)
            if any(_is_share(by_group, grouping, world_size) for world_size in world_sizes):
                return True
    return False


def _starts_like_a_share(by_group: list[list[Entry]], groupings: list[Grouping]) -> bool:
    """Rank 0 always owns the optimizer's first parameter."""
    firsts = {grouping[0][0].shape for grouping in groupings if grouping[0] and len(grouping) <= len(by_group)}
    return bool(by_group[0]) and state_shape(by_group[0][0]) in {None, *firsts}


def _groupings(checkpoint: Checkpoint) -> list[Grouping]:
    """The groups that the optimizer may have had."""
    model = checkpoint.model
    if model is not None and model.groups is not None:
        return [[as_oss_parameters(model, group) for group in model.groups]]
    if model is not None:
        return _usual_groupings(as_oss_parameters(model, model.owners))
    candidates = parameters.once_each(parameters.candidates(checkpoint))
    try:
        readings = list(parameters.readings(candidates))
    except Undecided:
        readings = [candidates, [candidates[position] for position in parameters.certain(candidates)]]
    groupings = []
    for reading in readings:
        groupings += _usual_groupings([oss.Parameter(candidate.member.shape) for candidate in reading])
    return groupings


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


def _is_share(by_group: list[list[Entry]], grouping: Grouping, world_size: int) -> bool:
    """Whether the entries fit the parameters that rank 0 gets among so many ranks."""
    for entries, group, owners in zip(by_group, grouping, oss.partition(grouping, world_size), strict=True):
        shapes = [parameter.shape for parameter, rank in zip(group, owners, strict=True) if rank == 0]
        if len(entries) != len(shapes) or not all(map(state_fits, entries, shapes)):
            return False
    return True
