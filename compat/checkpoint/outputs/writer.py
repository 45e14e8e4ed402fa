"""Move the planned bytes. Reading, checksums, writing and reading back overlap, a few blocks at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from compat.checkpoint.errors import DestinationError
from compat.checkpoint.outputs.plan import PlannedFile
from compat.checkpoint.progress import Advance, unobserved
from compat.checkpoint.stores.store import Stage, StagedFile
from compat.checkpoint.tensors.storage import BLOCK_BYTES
from compat.checkpoint.threads import in_parallel

Checksums = list[list[int]]  # of each file's extents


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


def write_files(files: Sequence[PlannedFile], stage: Stage) -> Checksums:
    """Take all the steps below, for files that this process writes alone."""
    create_files(files, stage)
    checksums = write_frames(files, stage, write_blocks(files, stage, blocks_of(files)))
    sync_files(files, stage)
    return checksums


def create_files(files: Sequence[PlannedFile], stage: Stage) -> None:
    for planned in files:
        stage.create(planned.name, planned.size)


def write_blocks(
    files: Sequence[PlannedFile], stage: Stage, blocks: Sequence[Block], advance: Advance = unobserved
) -> dict[Block, int]:
    """Write the blocks, read each back, and return their checksums. Other processes may write the other blocks."""
    checksums: dict[Block, int] = {}

    def work(remaining: Iterator[Block]) -> None:
        values, readback = np.empty((2, BLOCK_BYTES), np.uint8)
        for block in remaining:
            planned = files[block.file]
            tensor, data = planned.extents[block.extent].tensor, values[: block.nbytes]
            tensor.fill(block.start, data.view(tensor.dtype.bits))
            with stage.open(planned.name) as file:
                checksums[block] = _write_checked(file, block.offset, data.data, readback.data)
            advance(block.nbytes)

    in_parallel(work, blocks)
    return checksums


def write_frames(files: Sequence[PlannedFile], stage: Stage, written: dict[Block, int]) -> Checksums:
    """Write what lies between the tensors, given the checksums of all blocks. Returns those of the extents."""
    checksums = [[0] * len(planned.extents) for planned in files]
    for block in blocks_of(files):
        own = checksums[block.file]
        own[block.extent] = crc32_combine(own[block.extent], written[block], block.nbytes)
    for planned, own in zip(files, checksums, strict=True):
        with stage.open(planned.name) as file:
            for offset, data in planned.frames(own):
                _write_checked(file, offset, memoryview(data), memoryview(bytearray(len(data))))
    return checksums


def sync_files(files: Sequence[PlannedFile], stage: Stage) -> None:
    for planned in files:
        with stage.open(planned.name) as file:
            file.sync()


def _write_checked(file: StagedFile, offset: int, data: memoryview, readback: memoryview) -> int:
    checksum = crc32(data)
    file.write(offset, data)
    count = file.read_into(offset, readback[: data.nbytes])
    if count < data.nbytes or crc32(readback[:count]) != checksum:
        raise DestinationError("does not read back as it was written", advice="Check the disk, or use another.")
    if data.nbytes >= BLOCK_BYTES // 4:
        file.release(offset, data.nbytes)
    return checksum
