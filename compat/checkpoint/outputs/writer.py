"""Move the planned bytes. Reading, checksums, writing and reading back overlap, a few blocks at a time."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from compat.checkpoint.errors import DestinationError
from compat.checkpoint.outputs.plan import PlannedFile
from compat.checkpoint.progress import Advance, unobserved
from compat.checkpoint.stores.store import SeekableStage, StagedFile
from compat.checkpoint.tensors.storage import BLOCK_BYTES
from compat.checkpoint.threads import in_parallel

Checksums = list[list[int]]  # of each file's extents

_MOST_OPEN = 32


class Block(NamedTuple):
    """As much of a tensor as is in memory at one time."""

    file: int
    extent: int
    start: int  # in elements of the extent's tensor
    offset: int  # in the file
    nbytes: int


def blocks_of(files: Sequence[PlannedFile]) -> list[Block]:
    blocks = []
    for file, planned in enumerate(files):
        for extent, (tensor, offset) in enumerate(planned.extents):
            size = tensor.dtype.itemsize
            step = BLOCK_BYTES // max(size, 2)
            for start in range(0, tensor.numel, step):
                blocks.append(Block(file, extent, start, offset + start * size, min(step, tensor.numel - start) * size))
    return blocks


def write_files(files: Sequence[PlannedFile], stage: SeekableStage, advance: Advance = unobserved) -> Checksums:
    """Write files that this process writes alone. Each is opened once."""
    checksums: Checksums = []
    for batch in batches(files):
        with opened(batch, stage, create=True) as handles:
            checksums += write_frames(batch, handles, write_blocks(batch, handles, blocks_of(batch), advance))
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
        values, readback = np.empty((2, BLOCK_BYTES), np.uint8)
        for block in remaining:
            tensor, data = files[block.file].extents[block.extent].tensor, values[: block.nbytes]
            tensor.fill(block.start, data.view(tensor.dtype.bits))
            checksums[block] = _write_checked(handles[block.file], block.offset, data.data, readback.data)
            advance(block.nbytes)

    in_parallel(work, blocks)
    return checksums


def write_frames(files: Sequence[PlannedFile], handles: Sequence[StagedFile], written: dict[Block, int]) -> Checksums:
    """Write what lies between the tensors, given the checksums of all blocks. Returns those of the extents."""
    checksums = [[0] * len(planned.extents) for planned in files]
    for block in blocks_of(files):
        own = checksums[block.file]
        own[block.extent] = crc32_combine(own[block.extent], written[block], block.nbytes)
    for planned, handle, own in zip(files, handles, checksums, strict=True):
        for offset, data in planned.frames(own):
            _write_checked(handle, offset, memoryview(data), memoryview(bytearray(len(data))))
    return checksums


def sync_files(handles: Sequence[StagedFile]) -> None:
    for handle in handles:
        handle.sync()


def _write_checked(file: StagedFile, offset: int, data: memoryview, readback: memoryview) -> int:
    checksum = crc32(data)
    file.write(offset, data)
    count = file.read_into(offset, readback[: data.nbytes])
    if count < data.nbytes or crc32(readback[:count]) != checksum:
        raise DestinationError("does not read back as it was written", advice="Check the disk, or use another.")
    if data.nbytes >= BLOCK_BYTES // 4:
        file.release(offset, data.nbytes)
    return checksum
