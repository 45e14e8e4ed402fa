"""Move the planned bytes. Reading, checksums, writing and reading back overlap, a few blocks at a time."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from compat.checkpoint.errors import DestinationError
from compat.checkpoint.outputs.plan import OutputPlan
from compat.checkpoint.progress import Advance
from compat.checkpoint.tensors.storage import BLOCK_BYTES
from compat.checkpoint.threads import in_parallel


class Block(NamedTuple):
    file: int
    extent: int
    start: int  # in elements of the extent's tensor
    numel: int


def blocks_of(plan: OutputPlan) -> list[Block]:
    blocks = []
    for file, planned in enumerate(plan.files):
        for extent, (tensor, _) in enumerate(planned.extents):
            step = BLOCK_BYTES // max(tensor.dtype.itemsize, 2)
            blocks += [Block(file, extent, at, min(step, tensor.numel - at)) for at in range(0, tensor.numel, step)]
    return blocks


def create_files(plan: OutputPlan, folder: Path) -> None:
    for planned in plan.files:
        with open(folder / planned.name, "xb") as file:
            file.truncate(planned.size)


def write_blocks(plan: OutputPlan, folder: Path, blocks: Sequence[Block], advance: Advance) -> dict[Block, int]:
    """Write the blocks, read each back, and return their checksums. Other processes may write the other blocks."""
    checksums: dict[Block, int] = {}

    def work(remaining: Iterator[Block]) -> None:
        values, readback = np.empty((2, BLOCK_BYTES), np.uint8)
        for block in remaining:
            planned = plan.files[block.file]
            tensor, offset = planned.extents[block.extent]
            data = values[: block.numel * tensor.dtype.itemsize]
            tensor.fill(block.start, data.view(tensor.dtype.bits))
            offset += block.start * tensor.dtype.itemsize
            with open(folder / planned.name, "r+b", buffering=0) as file:
                checksums[block] = _write_checked(file.fileno(), offset, data.data, readback.data)
            advance(data.nbytes)

    in_parallel(work, blocks)
    return checksums


def extent_checksums(plan: OutputPlan, checksums: dict[Block, int]) -> list[list[int]]:
    combined = [[0] * len(planned.extents) for planned in plan.files]
    for block in blocks_of(plan):
        nbytes = block.numel * plan.files[block.file].extents[block.extent].tensor.dtype.itemsize
        combined[block.file][block.extent] = crc32_combine(combined[block.file][block.extent], checksums[block], nbytes)
    return combined


def write_frames(plan: OutputPlan, folder: Path, checksums: list[list[int]]) -> None:
    for planned, own in zip(plan.files, checksums, strict=True):
        with open(folder / planned.name, "r+b", buffering=0) as file:
            for offset, data in planned.frames(own):
                _write_checked(file.fileno(), offset, memoryview(data), memoryview(bytearray(len(data))))


def sync_files(plan: OutputPlan, folder: Path) -> None:
    for planned in plan.files:
        with open(folder / planned.name, "r+b", buffering=0) as file:
            os.fsync(file.fileno())


def _write_checked(descriptor: int, offset: int, data: memoryview, readback: memoryview) -> int:
    checksum, done = crc32(data), 0
    while done < data.nbytes:
        done += os.pwrite(descriptor, data[done:], offset + done)
    done = 0
    while done < data.nbytes and (count := os.preadv(descriptor, [readback[done : data.nbytes]], offset + done)):
        done += count
    if done < data.nbytes or crc32(readback[:done]) != checksum:
        raise DestinationError("does not read back as it was written", advice="Check the disk, or use another.")
    if data.nbytes >= BLOCK_BYTES // 4 and hasattr(os, "posix_fadvise"):
        # This sends the pages to the disk now, and not all at once in the final sync.
        os.posix_fadvise(descriptor, offset, data.nbytes, os.POSIX_FADV_DONTNEED)
    return checksum
