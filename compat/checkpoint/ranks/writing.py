"""Write one output plan on the ranks of a team, and commit it. Each rank writes a consecutive share of the blocks."""

import contextlib
import socket
from collections.abc import Iterator, Sequence

from zlib_ng.zlib_ng import crc32

from compat.checkpoint.errors import DestinationError, writing_to
from compat.checkpoint.outputs import readback, writer
from compat.checkpoint.outputs.destination import stage_for
from compat.checkpoint.outputs.formats import Output
from compat.checkpoint.outputs.plan import OutputPlan
from compat.checkpoint.outputs.writer import Block
from compat.checkpoint.progress import progress_bar
from compat.checkpoint.ranks.checks import check_storages_together
from compat.checkpoint.ranks.team import Team, share
from compat.checkpoint.stores.store import Stage
from compat.checkpoint.tensors.storage import SourceFile, Storage


@contextlib.contextmanager
def shared_stage(output: Output, overwrite: bool, team: Team) -> Iterator[Stage]:
    """One stage for all ranks. The first of them claims it, commits it and clears it."""
    stage = stage_for(output, overwrite)

    def join(token: str) -> None:
        stage.join(token)
        if not stage.folder.is_folder():
            raise DestinationError(
                "is not the place where the first rank writes",
                file=output.destination,
                advice="Give every rank the same destination, on a file system that they share.",
            )

    with contextlib.ExitStack() as stack:
        token = team.on_first(lambda: stack.enter_context(stage).token)
        team.run(lambda: None if team.is_first else join(token))
        yield stage


def write_plan(plan: OutputPlan, stage: Stage, team: Team, sources: list[Storage], progress: bool = False) -> None:
    """`sources` are checked before the commit. Most are read in full on the way, and cost nothing more."""
    reporting, is_shown = writing_to(stage.destination), progress and team.is_first
    blocks = sorted(writer.blocks_of(plan.files), key=lambda block: (block.file, block.offset))
    own = share(blocks, lambda block: block.nbytes, team.index, team.size)

    @reporting
    def create() -> None:
        stage.require_room(plan.size)
        writer.create_files(plan.files, stage)

    @reporting
    def write() -> dict[Block, int]:
        with progress_bar("converting", sum(block.nbytes for block in own), is_shown) as advance:
            checksums = writer.write_blocks(plan.files, stage, own, advance)
        if team.size > 1:
            writer.sync_files(plan.files, stage)
        return checksums

    @reporting
    def finish() -> None:
        checksums = writer.write_frames(plan.files, stage, written)
        readback.require_as_planned(plan, stage.folder, checksums)
        writer.sync_files(plan.files, stage)
        stage.carry(plan.carried())
        stage.commit(None if plan.is_folder else plan.files[0].name)

    team.on_first(create)
    written = {block: checksum for theirs in team.gather(write) for block, checksum in theirs.items()}
    if len(set(team.gather(socket.gethostname))) > 1:
        team.run(reporting(lambda: _read_again(plan, stage, own, written)))
    check_storages_together(sources, team, is_shown)
    team.on_first(finish)


def _read_again(plan: OutputPlan, stage: Stage, blocks: Sequence[Block], written: dict[Block, int]) -> None:
    """A network file system may write whole pages, and so undo what another machine wrote beside."""
    files = [SourceFile(stage.folder / planned.name) for planned in plan.files]
    for block in blocks:
        if crc32(files[block.file].read(block.offset, block.nbytes)) != written[block]:
            advice = "Convert on one machine: this file system does not let several write one file."
            raise DestinationError("does not read back as it was written", advice=advice)
