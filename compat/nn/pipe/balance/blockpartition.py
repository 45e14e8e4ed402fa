"""Cut a sequence of costs into blocks of similar sums, after Bárány and Grinberg, "Block partitions of sequences"."""

import itertools
from collections.abc import Sequence

from compat._imports import mirror_fairscale


def solve(sequence: Sequence[int], partitions: int = 1) -> list[list[int]]:
    """Consecutive blocks of similar sums, none of them empty.

    It is the cut that fairscale finds and not always the best, because a Pipe's keys depend on it.
    """
    if not 1 <= partitions <= len(sequence):
        raise ValueError(f"partitions must be between 1 and the {len(sequence)} layers, not {partitions}")
    lowest = min(sequence)
    spread = (max(sequence) - lowest) or 1
    costs = [(cost - lowest) / spread for cost in sequence]
    edges = [len(costs) // partitions * block for block in range(partitions)] + [len(costs)]

    def ranking() -> list[tuple[float, int]]:
        return sorted((sum(costs[start:end]), block) for block, (start, end) in enumerate(itertools.pairwise(edges)))

    # The lightest block takes an item from its neighbour on the heaviest one's side, until that one has given.
    peak, heaviest = ranking()[-1]
    trough, lightest = ranking()[0]
    while peak > trough + 1:
        if heaviest < lightest:
            giver = lightest - 1
            edges[lightest] -= 1
        else:
            giver = lightest + 1
            while edges[giver] == edges[giver + 1]:  # fairscale takes from an empty block, and may never finish
                giver += 1
            edges[giver] += 1
        if giver == heaviest:
            peak, heaviest = ranking()[-1]
        trough, lightest = ranking()[0]
    return [list(sequence[start:end]) for start, end in itertools.pairwise(_without_empty_blocks(edges))]


def _without_empty_blocks(edges: list[int]) -> list[int]:
    """The cheapest layers count as nothing, so the search can leave a block with none."""
    spaced = [0]
    for index, edge in enumerate(edges[1:], start=1):
        latest = edges[-1] - (len(edges) - 1 - index)
        spaced.append(min(max(edge, spaced[-1] + 1), latest))
    return spaced


mirror_fairscale(__name__)
