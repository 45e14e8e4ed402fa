"""Which rank owns which parameter under OSS, and the four generations of its state dict."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from compat.checkpoint.errors import AmbiguousError, MismatchError
from compat.checkpoint.layouts.optimizer import entries, settings, state_fits

Saved = Mapping[str, Any]
Owners = list[list[int]]  # for each group, the rank of each of its parameters

FROZEN_COST = 1


class Parameter(NamedTuple):
    """What the partition needs to know of a parameter."""

    shape: tuple[int, ...]
    trainable: bool = True


def next_owner(loads: Sequence[int]) -> int:
    """The rank that gets the next parameter: the first of those with the fewest elements so far."""
    return loads.index(min(loads))


def partition(groups: Sequence[Sequence[Parameter]], world_size: int, *, frozen_is_cheap: bool = True) -> Owners:
    """Hand out parameters in order, each to the least loaded rank. Before 0.1.2 frozen ones counted in full."""
    loads, owners = [0] * world_size, []
    for group in groups:
        ranks = []
        for shape, trainable in group:
            ranks.append(next_owner(loads))
            loads[ranks[-1]] += math.prod(shape) if trainable or not frozen_is_cheap else FROZEN_COST
        owners.append(ranks)
    return owners


def generation(saved: Saved) -> int:
    """1 to 3 keep the ranks apart. 4 has the layout of a plain optimizer, as one rank's own state has."""
    if "states" in saved:
        return 1
    if isinstance(saved["state"], list):
        return 3 if "partition" in saved else 2
    return 4


def split_ranks(saved: Saved) -> list[Saved]:
    """The state dict of each rank's inner optimizer, from generation 1, 2 or 3."""
    if generation(saved) < 3:
        return list(saved["states" if generation(saved) == 1 else "state"])
    return [
        {"state": state, "param_groups": saved["param_groups"][start:stop]}
        for state, (start, stop) in zip(saved["state"], saved["partition"], strict=True)
    ]


def merge_ranks(ranks: Sequence[Saved], owners: Owners) -> dict[str, Any] | None:
    """Generation 4 from the ranks' state dicts, or None if they do not have the counts that `owners` implies."""
    group_settings: dict[int, dict[str, Any]] = {}
    for rank, saved in enumerate(ranks):
        counts = {index: group.count(rank) for index, group in enumerate(owners)}
        if len(saved["param_groups"]) != len(owners):  # generation 1 omits the groups in which a rank owns nothing
            counts = {index: count for index, count in counts.items() if count}
        if list(counts.values()) != [len(group["params"]) for group in saved["param_groups"]]:
            return None
        for index, group in zip(counts, saved["param_groups"], strict=True):
            group_settings.setdefault(index, settings(group))
    queues = [iter(entries(saved)) for saved in ranks]
    merged = [next(queues[rank]) for group in owners for rank in group]
    positions = iter(range(len(merged)))
    return {
        "state": {position: entry for position, entry in enumerate(merged) if entry},
        "param_groups": [
            {**group_settings.get(index, {}), "params": [next(positions) for _ in group]}
            for index, group in enumerate(owners)
        ],
    }


def merge_for(ranks: Sequence[Saved], groups: Sequence[Sequence[Parameter]], *, old: bool = False) -> dict[str, Any]:
    """Generation 4 for an optimizer over `groups`. `old` says that the state is known to predate 0.1.2."""
    parameters = [parameter for group in groups for parameter in group]
    fitting: dict[tuple[int, ...], dict[str, Any]] = {}
    for frozen_is_cheap in (False,) if old else (True, False):
        owners = partition(groups, len(ranks), frozen_is_cheap=frozen_is_cheap)
        merged = merge_ranks(ranks, owners)
        if merged and all(state_fits(entry, parameters[index].shape) for index, entry in merged["state"].items()):
            fitting[tuple(rank for group in owners for rank in group)] = merged
    possible = list(fitting.values())
    if len(possible) > 1:
        possible = [
            merged for merged in possible if all(parameters[index].trainable for index in merged["state"])
        ] or possible
    if not possible:
        raise MismatchError(
            f"the OSS state of {len(ranks)} ranks does not fit these parameters",
            advice="Give the optimizer the parameters and groups of the saving run, in the same order.",
        )
    if len(possible) > 1:
        raise AmbiguousError(
            "with frozen parameters, this OSS state fits the partitions of both older and newer fairscale",
            advice="Load it with the fairscale release that wrote it, and save it in a plain optimizer's layout.",
        )
    return possible[0]
