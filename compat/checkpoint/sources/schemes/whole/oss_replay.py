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
            own = queues[rank][taken[rank]]
            if generation > 1 and own.group < group:
                break
            group = own.group
            order.append(rank)
            taken[rank] += 1
            if own.cost is None:
                choices = [(size, left - Counter([size])) for size in sorted(left)]
                choices += [(oss.FROZEN_COST, left)] if generation > 2 or not choices else []
                for cost, rest in choices:  # frozen comes last, and so is tried first
                    pending.append((order[:], [*loads[:rank], loads[rank] + cost, *loads[rank + 1 :]], taken[:], rest))
                break
            loads[rank] += own.cost
        else:
            yield _grouped(order, queues, ranks, generation)


def _grouped(order: list[int], queues: list[list[_Id]], ranks: Sequence[dict[str, Any]], generation: int) -> oss.Owners:
    remaining = [iter(queue) for queue in queues]
    sequence = [(rank, next(remaining[rank]).group) for rank in order]
    if generation > 1:
        return [[rank for rank, own in sequence if own == index] for index in range(len(ranks[0]["param_groups"]))]
    # Generation 1 omits a rank's empty groups, so only the settings show where one group ends.
    owners: oss.Owners = []
    local: dict[int, int] = {}
    current = None
    for rank, own in sequence:
        found = settings(ranks[rank]["param_groups"][own])
        if (
            current is not None
            and same_value(found, current)
            and local.get(rank, own) != own
            and owners[-1][-1] != rank
        ):
            raise Undecided  # two groups with equal settings
        if current is None or not same_value(found, current) or local.get(rank, own) != own:
            owners.append([])
            local, current = {}, found
        local[rank] = own
        owners[-1].append(rank)
    return owners
