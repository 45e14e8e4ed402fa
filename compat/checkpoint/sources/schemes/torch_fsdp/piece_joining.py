"""Join the pieces of torch's sharded tensors, by the ranks and the offsets that they record."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from compat.checkpoint.combining.ranked import Ranked
from compat.checkpoint.contents.advice import ONE_SAVE
from compat.checkpoint.contents.checkpoint import Findings
from compat.checkpoint.errors import CheckpointError, DamagedError, MismatchError, listing
from compat.checkpoint.stores import Location
from compat.checkpoint.tensors.boxes import Box, Shape
from compat.checkpoint.tensors.compare import known_to_differ, same_bits
from compat.checkpoint.tensors.lazy import Chain, LazyTensor, Mosaic, Span, Zeros
from compat.checkpoint.tensors.pieces import Holder, Piece

Copy = tuple[Location, LazyTensor]


def pieces_among(values: Iterable[object]) -> list[Piece]:
    return [value for value in values if isinstance(value, Piece)]


def require_recorded_ranks(files: Ranked[list[Piece]], findings: Findings) -> None:
    """Compare the files with the ranks that their pieces record. Only replicas may be absent."""
    files.require_same(len, lambda odd, usual: f"it has {odd} sharded tensors, and that one {usual}")
    holders = files.map(lambda pieces: max((piece.holder for piece in pieces), key=lambda holder: holder.world_size))
    holders.require_same(
        lambda holder: holder.world_size, lambda odd, usual: f"its world size is {odd}, and that one's {usual}"
    )
    _require_each_once_and_in_order(holders)
    recorded, world_size = [holder.rank for holder in holders.values], holders.first.world_size
    if len(files) == world_size:
        return
    for pieces in zip(*files.values, strict=True):
        if len({piece.holder.shard for piece in pieces}) < math.prod(pieces[0].holder.cuts):
            raise replace(files, numbers=recorded, total=None).incomplete(world_size)
    absent = listing(sorted(set(range(world_size)).difference(recorded)), 8)
    if all(piece.holder.group_size == world_size for piece in files.first):
        findings.notice(f"These ranks have no file here, and held only replicas of the others' shards: {absent}.")
    else:
        findings.assume(
            f"These ranks have no file here, and are taken for replicas, as under hybrid sharding: {absent}. If they "
            "held other parts of the model, the output lacks those.",
            as_notice_too=True,
        )


def _require_each_once_and_in_order(holders: Ranked[Holder]) -> None:
    written: dict[int, Location] = {}
    for file, holder in zip(holders.files, holders.values, strict=True):
        if holder.rank in written:
            cause = f"is rank {holder.rank}'s, as {written[holder.rank]} is: one of the two is a copy"
            raise MismatchError(cause, file=file, advice="Restore the file that was overwritten, or move the copy.")
        written[holder.rank] = file
    for number, (rank, file), expected in zip(holders.numbers, written.items(), sorted(written), strict=True):
        if rank != expected:
            cause = f"is not rank {number}: its tensors record that rank {rank} wrote it"
            raise MismatchError(cause, file=file, advice="Rename the files after the ranks that wrote them.")


def as_pieces(name: str, values: Ranked[Any]) -> Ranked[Piece]:
    """Require that every rank has a piece of the same tensor, cut in the same way."""
    values.require_same(_described, lambda odd, usual: f"{name} is {odd} here and {usual} there")
    return values


def _described(value: object) -> str:
    return f"{value} in {list(value.holder.cuts)} shards" if isinstance(value, Piece) else "not sharded"


def join_pieces(name: str, values: Ranked[Any], findings: Findings) -> LazyTensor:
    """The whole tensor. Ranks that have the same box of it are replicas, and must agree to the bit."""
    pieces, whole = as_pieces(name, values), values.first
    if not whole.numel:
        return Zeros(whole.dtype, whole.shape)
    copies: dict[Box, list[Copy]] = defaultdict(list)
    for file, piece in zip(pieces.files, pieces.values, strict=True):
        for offsets, tile in piece.tiles:
            copies[offsets, tile.shape].append((file, tile))
    if not _cover(list(copies), whole.shape):
        raise DamagedError(f"has shards of {name} that overlap or leave gaps", file=pieces.files[0], advice=ONE_SAVE)
    require_equal_copies(name, list(copies.values()), findings)
    tiles = [(box[0], copies[box][0][1]) for box in sorted(copies)]
    if all(tile.shape[1:] == whole.shape[1:] for _, tile in tiles):
        return Span(Chain([tile for _, tile in tiles]), whole.shape)
    return Mosaic(whole.dtype, whole.shape, tiles)


def _cover(boxes: list[Box], shape: Shape) -> bool:
    """Whether distinct boxes are the cells of a grid over the shape."""
    cells = 1
    for dim, size in enumerate(shape):
        spans = sorted({(offsets[dim], offsets[dim] + sizes[dim]) for offsets, sizes in boxes})
        if [*(start for start, _ in spans), size] != [0, *(stop for _, stop in spans)]:
            return False
        cells *= len(spans)
    return cells == len(boxes)


def require_equal_copies(name: str, shards: list[list[Copy]], findings: Findings) -> None:
    """`shards` has the copies of each shard. What checksums show is refused now, and the rest once values are read."""
    pairs = [(first, other) for first, *others in shards for other in others]

    def check() -> None:
        for (first_file, first), (file, other) in pairs:
            if known_to_differ(first, other) or not same_bits(first, other):
                raise not_replicas(name, file, first_file)

    if pairs:
        findings.check(check, now=any(known_to_differ(first[1], other[1]) for first, other in pairs))


def not_replicas(name: str, file: Location, first: Location) -> CheckpointError:
    return MismatchError(
        f"{name} differs from its copy in {first}, so the two ranks are not replicas",
        file=file,
        advice=f"{ONE_SAVE} If they hold different parts of the model, convert each group of ranks by itself. If FSDP "
        "did not manage this parameter, nothing kept the ranks' copies in step.",
    )


def replicas_by_shard(pieces: Ranked[Piece]) -> list[list[int]]:
    """For each shard in order, the positions of the ranks that hold it."""
    positions = defaultdict(list)
    for position, piece in enumerate(pieces.values):
        positions[piece.holder.shard].append(position)
    return [positions[shard] for shard in sorted(positions)]
