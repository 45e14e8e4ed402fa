"""Write `pt` or safetensors. The other ranks leave their chunks in the stage, and the first one joins them."""

import itertools
from collections.abc import Sequence

from compat.checkpoint.errors import writing_to
from compat.checkpoint.live.save.merging import RankChunk
from compat.checkpoint.outputs.formats import Output
from compat.checkpoint.outputs.plan import Extent, OutputPlan, PlannedFile
from compat.checkpoint.ranks.team import Team
from compat.checkpoint.ranks.writing import hand_over, write_plan
from compat.checkpoint.stores.stage import Stage
from compat.checkpoint.tensors.lazy import Stored
from compat.checkpoint.tensors.storage import SourceFile, Storage


class OneFile:
    """One rank's part in writing a format that has a single file."""

    def __init__(self, output: Output, plan: OutputPlan, chunks: Sequence[RankChunk], team: Team) -> None:
        self._output, self._plan, self._team = output, plan, team
        self._by_writer: list[list[RankChunk]] = [[] for _ in range(team.size)]
        for chunk in chunks:
            self._by_writer[chunk.writer].append(chunk)

    def write(self, stage: Stage) -> None:
        team = self._team

        @writing_to(stage.destination)
        def leave_chunks() -> list[int]:
            return [] if team.is_first else hand_over(self._file_of(team.index), stage)

        def join() -> None:
            stage.staged.store.forget()
            stage.staged.store.expect_tensors([stage.staged.path / _name_of(index) for index in range(1, team.size)])
            storages: list[Storage] = []
            for index in range(1, team.size):
                storages += self._find_chunks(index, stage, checksums[index])
            write_plan(self._output, self._plan, stage, Team(), lambda: storages)

        checksums = team.gather(leave_chunks)
        team.on_first(join)

    def _file_of(self, index: int) -> PlannedFile:
        """One rank's chunks, end to end."""
        chunks = self._by_writer[index]
        *offsets, size = itertools.accumulate((chunk.nbytes for chunk in chunks), initial=0)
        return PlannedFile(_name_of(index), size, list(map(Extent, chunks, offsets)), lambda checksums: [])

    def _find_chunks(self, index: int, stage: Stage, checksums: Sequence[int]) -> list[Storage]:
        """Point another rank's chunks to the file in which it left them, and return that file's storages."""
        planned = self._file_of(index)
        file = SourceFile(stage.staged / planned.name)
        for chunk, extent, checksum in zip(self._by_writer[index], planned.extents, checksums, strict=True):
            chunk.values = Stored(Storage(file, extent.offset, chunk.nbytes, checksum), chunk.dtype, chunk.shape)
        return file.storages


def _name_of(index: int) -> str:
    return f"chunks-{index}"
