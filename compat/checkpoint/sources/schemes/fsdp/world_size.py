"""How many ranks wrote a set of shards, and whether the files are those ranks in their order."""

import itertools
from collections.abc import Sequence

from compat.checkpoint.combining.fsdp_shards import misplaced_rank
from compat.checkpoint.combining.ranked import Ranked
from compat.checkpoint.contents.checkpoint import Findings
from compat.checkpoint.errors import MismatchError, listing
from compat.checkpoint.layouts.fsdp import Unit, shard_padding, shard_size, world_sizes
from compat.checkpoint.tensors.compare import blocks, holds_no_numbers
from compat.checkpoint.tensors.lazy import LazyTensor, Span

_RANK_ORDER = "Check that each file's name has the rank that wrote it, and that no file is a copy of another."


def require_all_ranks(shards: Ranked, sizes: Sequence[tuple[Unit, int]], findings: Findings, hint: str) -> None:
    """Refuse files that are not all of the ranks.

    `sizes` are the sharded units, each with the length of its shards. Only they show a missing last rank.
    """
    if not sizes:
        return shards.require_complete() if len(shards) > 1 else None
    ranges = [world_sizes(unit.numel, size) for unit, size in sizes]
    possible = range(max(r.start for r in ranges), min(r.stop for r in ranges))
    if not possible:
        misfits = [(unit, size) for unit, size in sizes if size != shard_size(unit.numel, len(shards))]
        unit, size = (misfits or sizes)[0]
        raise MismatchError(
            f"{unit.key} has {size} elements, which is no share of {unit.numel} on {len(shards)} ranks",
            file=shards.files[0],
            advice="Use the metadata of the same run. A wrapper on a smaller group of ranks has to be saved whole, "
            f"with state_dict().{hint}",
        )
    numbers, count = shards.numbers, len(shards)
    if count in possible and shards.total in (None, count):
        if numbers == list(range(count)):
            return
        is_even = len({b - a for a, b in itertools.pairwise(numbers)}) == 1
        if is_even and (shards.total == count or numbers[-1] + 1 not in possible):
            text = f"The files numbered {listing(numbers, None)} are taken as ranks 0 to {count - 1}."
            findings.assume(text, as_notice_too=True)
            return
    nearest = min(max(numbers[-1] + 1, possible.start), possible.stop - 1)
    raise shards.incomplete(shards.total or nearest, hint)


def require_recorded_padding(recorded: Ranked[dict[str, Unit]], sharded: Sequence[Unit]) -> bool:
    """Each rank's metadata has its own padding, which shows the order. False if there is only one rank's metadata."""
    count = len(recorded)
    if not any(shard_padding(unit.numel, count, count - 1) for unit in sharded):
        return True
    if all(units == recorded.first for units in recorded.values):
        return False
    for unit in sharded:
        paddings = [units[unit.key].padding for units in recorded.values]
        if (rank := misplaced_rank(unit, paddings)) is not None:
            cause = f"is not rank {rank} of {count}: it pads {unit.key} with {paddings[rank]} elements"
            expected = shard_padding(unit.numel, count, rank)
            raise MismatchError(
                f"{cause}, and that rank with {expected}", file=recorded.files[rank], advice=_RANK_ORDER
            )
    return True


def require_zero_padding(shards: Ranked[dict[str, LazyTensor]], sharded: Sequence[Unit], hint: str) -> None:
    """Values in the padding mean that another rank's file is in this place. fp16 Adam can turn its zeros into NaN."""
    for rank, (file, tensors) in enumerate(zip(shards.files, shards.values, strict=True)):
        for unit in sharded:
            shard, padding = tensors[unit.key], shard_padding(unit.numel, len(shards), rank)
            tail = Span(shard, [padding], shard.numel - padding)
            if padding and any(block.any() for block in blocks(tail)) and not holds_no_numbers(tail):
                for storage in shard.storages():
                    storage.check()
                cause = f"is not rank {rank} of {len(shards)}: {unit.key} has values where that rank has padding"
                raise MismatchError(cause, file=file, advice=_RANK_ORDER + hint)
