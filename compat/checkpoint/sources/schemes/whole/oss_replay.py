"""Replay OSS's partition from the files alone, to learn the order in which the ranks' ids interleave."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from compat.checkpoint.layouts import oss
from compat.checkpoint.layouts.optimizer import entries, settings, state_shape
from compat.checkpoint.sources.schemes.matching import SEARCH_STEPS, Undecided
from compat.checkpoint.tensors.compare import same_value


class _Id(NamedTuple):
    """One parameter in a rank's optimizer."""

    group: int  # among its rank's groups
    cost: int | None  # None without state


def replay(ranks: Sequence[dict[str, Any]], spare: Counter[int], generation: int) -> Iterator[oss.Owners]:
    """Every partition that gives these ranks. A parameter without state was frozen, or has one of the `spare` sizes."""
    queues = []
    for saved in ranks:
        groups = [index for index, group in enumerate(saved["param_groups"]) for _ in group["params"]]
        costs = [None if shape is None else math.prod(shape) for shape in map(state_shape, entries(saved))]
        queues.append(list(map(_Id, groups, costs)))
    total = sum(map(len, queues))
    steps = 0
    # Each partition so far: the owner of each parameter, each rank's load and ids taken, and the spare sizes left.
    pending: list[tuple[list[int], list[int], list[int], Counter[int]]] = [
        ([], [0] * len(ranks), [0] * len(ranks), spare)
    ]
    while pending:
        order, loads, taken, left = pending.pop()
        group = max((queues[rank][count - 1].group for rank, count in enumerate(taken) if count), default=0)
        while len(order) < total:
            steps += 1
            if steps > SEARCH_STEPS + total:
                raise Undecided
            rank = oss.next_owner(loads)
            if taken[rank] == len(queues[rank]):
                break
            next_id = queues[rank][taken[rank]]
            if generation > 1 and next_id.group < group:
                break
            group = next_id.group
            order.append(rank)
            taken[rank] += 1
            if next_id.cost is None:
                choices = [(size, left - Counter([size])) for size in sorted(left)]
                choices += [(oss.FROZEN_COST, left)] if generation > 2 or not choices else []
                for cost, rest in choices:  # frozen comes last, and so is tried first
                    pending.append((order[:], [*loads[:rank], loads[rank] + cost, *loads[rank + 1 :]], taken[:], rest))
                break
            loads[rank] += next_id.cost
        else:
            yield _grouped(order, queues, ranks, generation)


def _grouped(order: list[int], queues: list[list[_Id]], ranks: Sequence[dict[str, Any]], generation: int) -> oss.Owners:
    """Cut the owners of all parameters, in the optimizer's order, into its groups."""
    remaining = [iter(queue) for queue in queues]
    sequence = [(rank, next(remaining[rank]).group) for rank in order]
    if generation > 1:
        return [
            [rank for rank, local_group in sequence if local_group == index]
            for index in range(len(ranks[0]["param_groups"]))
        ]
    # Generation 1 omits a rank's empty groups, so only the settings show where one group ends.
    owners: oss.Owners = []
    local: dict[int, int] = {}
    current = None
    for rank, local_group in sequence:
        group_settings = settings(ranks[rank]["param_groups"][local_group])
        has_same_settings = current is not None and same_value(group_settings, current)
        is_ranks_next_group = local.get(rank, local_group) != local_group
        if has_same_settings and is_ranks_next_group and owners[-1][-1] != rank:
            raise Undecided  # two groups with equal settings
        if not has_same_settings or is_ranks_next_group:
            owners.append([])
            local, current = {}, group_settings
        local[rank] = local_group
        owners[-1].append(rank)
    return owners
