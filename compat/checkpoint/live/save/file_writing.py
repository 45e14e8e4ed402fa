"""Write `pt` or safetensors. The other ranks leave their pieces in the staging folder, and the first one joins them."""

import os
from collections.abc import Sequence
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from compat.checkpoint.commands import conversion
from compat.checkpoint.live.save.merging import Chunk
from compat.checkpoint.outputs.plan import OutputPlan
from compat.checkpoint.outputs.staging import Stage, reporting
from compat.checkpoint.ranks.team import Team
from compat.checkpoint.tensors.compare import blocks
from compat.checkpoint.tensors.lazy import Stored
from compat.checkpoint.tensors.storage import SourceFile, Storage


def write_file(plan: OutputPlan, chunks: Sequence[Chunk], stage: Stage, team: Team) -> None:
    by_writer: list[list[Chunk]] = [[] for _ in range(team.size)]
    for chunk in chunks:
        by_writer[chunk.writer].append(chunk)
    paths = [stage.folder / f"pieces-{index}" for index in range(team.size)]

    def hand_over() -> list[int]:
        with reporting(stage.destination):
            return [] if team.is_first else _write_pieces(by_writer[team.index], paths[team.index])

    def join() -> None:
        others = zip(by_writer[1:], paths[1:], checksums[1:], strict=True)
        conversion.write(plan, stage, [storage for own in others for storage in _find_pieces(*own)], progress=False)

    checksums = team.gather(hand_over)
    team.on_first(join)


def _write_pieces(chunks: Sequence[Chunk], path: Path) -> list[int]:
    checksums = [0] * len(chunks)
    with open(path, "xb") as file:
        for position, chunk in enumerate(chunks):
            for block in blocks(chunk):
                data = block.view("u1").data
                file.write(data)
                checksums[position] = crc32(data, checksums[position])
        file.flush()
        os.fsync(file.fileno())
    return checksums


def _find_pieces(chunks: Sequence[Chunk], path: Path, checksums: Sequence[int]) -> list[Storage]:
    file, offset, storages = SourceFile(path), 0, []
    for chunk, checksum in zip(chunks, checksums, strict=True):
        storages.append(Storage(file, offset, chunk.nbytes, checksum))
        chunk.values = Stored(storages[-1], chunk.dtype, chunk.shape)
        offset += chunk.nbytes
    return storages
