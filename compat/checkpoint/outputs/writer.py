"""Move the planned bytes. Reading, checksums, writing and reading back overlap, a few blocks at a time."""

import contextlib
import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from compat.checkpoint.errors import DestinationError
from compat.checkpoint.outputs.plan import PlannedFile
from compat.checkpoint.plumbing.progress import Advance, unobserved
from compat.checkpoint.plumbing.threads import in_parallel
from compat.checkpoint.stores.stage import SeekableStage, StagedFile
from compat.checkpoint.tensors.storage import BLOCK_BYTES

Checksums = list[list[int]]  # of each file's extents

_MOST_OPEN = 32
_AT_A_TIME = 2**20  # bytes; they stay in the processor's cache from the checksum to the comparison
_MOST_LISTED = 8192  # blocks; a list of them all would grow with the model


class Block(NamedTuple):
    """As much of a tensor as is in memory at one time."""

    file: int
    extent: int
    start: int  # in elements of the extent's tensor
    offset: int  # in the file
    nbytes: int


def blocks_of(files: Sequence[PlannedFile]) -> list[Block]:
    return [block for file, planned in enumerate(files) for block in _blocks_in(file, planned)]


def _blocks_in(file: int, planned: PlannedFile) -> Iterator[Block]:
    for extent, (tensor, offset) in enumerate(planned.extents):
        size = tensor.dtype.itemsize
        step = BLOCK_BYTES // max(size, 2)
        for start in range(0, tensor.numel, step):
            yield Block(file, extent, start, offset + start * size, min(step, tensor.numel - start) * size)


def _in_reading_order(files: Sequence[PlannedFile]) -> Iterator[Block]:
    """Tensor-parallel parts are written side by side, so that the rows which they share come from the disk once."""
    streams = [_blocks_in(file, planned) for file, planned in enumerate(files)]
    are_parts = len({planned.size for planned in files if planned.extents}) == 1
    return (
        heapq.merge(*streams, key=lambda block: (block.extent, block.start)) if are_parts else itertools.chain(*streams)
    )


def write_files(files: Sequence[PlannedFile], stage: SeekableStage, advance: Advance = unobserved) -> Checksums:
    """Write files that this process writes alone. Each is opened once."""
    checksums: Checksums = []
    for batch in batches(files):
        blocks, batch_checksums = _in_reading_order(batch), [[0] * len(planned.extents) for planned in batch]
        with opened(batch, stage, create=True) as handles:
            while some := list(itertools.islice(blocks, _MOST_LISTED)):
                _extend(batch_checksums, write_blocks(batch, handles, some, advance))
            _write_frames(batch, handles, batch_checksums)
        checksums += batch_checksums
    return checksums


def batches(files: Sequence[PlannedFile]) -> list[Sequence[PlannedFile]]:
    """The files, as many at a time as may be open."""
    return [files[start : start + _MOST_OPEN] for start in range(0, len(files), _MOST_OPEN)]


@contextlib.contextmanager
def opened(files: Sequence[PlannedFile], stage: SeekableStage, *, create: bool = False) -> Iterator[list[StagedFile]]:
    """The files, open for writing. They are synced before they are closed."""
    with contextlib.ExitStack() as stack:
        handles = [stack.enter_context(stage.open(planned.name, create=create)) for planned in files]
        if create:
            for planned, handle in zip(files, handles, strict=True):
                handle.resize(planned.size)
        yield handles
        sync_files(handles)


def write_blocks(
    files: Sequence[PlannedFile], handles: Sequence[StagedFile], blocks: Sequence[Block], advance: Advance = unobserved
) -> dict[Block, int]:
    """Write the blocks, read each back, and return their checksums. Other processes may write the other blocks."""
    checksums: dict[Block, int] = {}

    def work(remaining: Iterator[Block]) -> None:
        values, readback = np.empty(BLOCK_BYTES, np.uint8), bytearray(_AT_A_TIME)
        for block in remaining:
            tensor, data = files[block.file].extents[block.extent].tensor, values[: block.nbytes]
            tensor.fill(block.start, data.view(tensor.dtype.bits))
            checksums[block] = _write_checked(handles[block.file], block.offset, data.data, readback)
            advance(block.nbytes)

    in_parallel(work, blocks)
    return checksums


def write_frames(files: Sequence[PlannedFile], handles: Sequence[StagedFile], written: dict[Block, int]) -> Checksums:
    """Write what lies between the tensors, given the checksums of all blocks. Returns those of the extents."""
    checksums = [[0] * len(planned.extents) for planned in files]
    _extend(checksums, {block: written[block] for block in blocks_of(files)})
    _write_frames(files, handles, checksums)
    return checksums


def _extend(checksums: Checksums, written: dict[Block, int]) -> None:
    """Add the next blocks of some extents to the checksums of those."""
    for block in sorted(written):
        extent_checksums = checksums[block.file]
        extent_checksums[block.extent] = crc32_combine(extent_checksums[block.extent], written[block], block.nbytes)


def _write_frames(files: Sequence[PlannedFile], handles: Sequence[StagedFile], checksums: Checksums) -> None:
    for planned, handle, extent_checksums in zip(files, handles, checksums, strict=True):
        for offset, data in planned.frames(extent_checksums):
            _write_checked(handle, offset, memoryview(data), bytearray(min(len(data), _AT_A_TIME)))


def sync_files(handles: Sequence[StagedFile]) -> None:
    for handle in handles:
        handle.sync()


def _write_checked(file: StagedFile, offset: int, data: memoryview, readback: bytearray) -> int:
    """Write `data`, read it back through the buffer `readback`, and return its checksum."""
    checksum = 0
    for start in range(0, data.nbytes, _AT_A_TIME):
        piece = data[start : start + _AT_A_TIME]
        checksum = crc32(piece, checksum)
        file.write(offset + start, piece)
        count = file.read_into(offset + start, memoryview(readback)[: piece.nbytes])
        if count < piece.nbytes or not readback.startswith(piece):
            raise DestinationError("does not read back as it was written", advice="Check the disk, or use another.")
    if data.nbytes >= BLOCK_BYTES // 4:
        file.release(offset, data.nbytes)
    return checksum
