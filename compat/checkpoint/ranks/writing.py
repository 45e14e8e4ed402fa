"""Write one output plan on the ranks of a team, and commit it."""

import contextlib
import functools
import socket
from collections.abc import Callable, Iterator, Sequence

from zlib_ng.zlib_ng import crc32

from compat.checkpoint.errors import DestinationError, writing_to
from compat.checkpoint.outputs import readback, writer
from compat.checkpoint.outputs.destination import claim_of, replaced_by, require_fitting_neighbours
from compat.checkpoint.outputs.formats import Output
from compat.checkpoint.outputs.plan import OutputPlan, PlannedFile
from compat.checkpoint.outputs.sent import staged_folder
from compat.checkpoint.outputs.sequential import send_file
from compat.checkpoint.outputs.writer import Block, Checksums
from compat.checkpoint.plumbing.progress import progress_bar, unobserved
from compat.checkpoint.ranks.checks import check_storages_together
from compat.checkpoint.ranks.team import Team, share
from compat.checkpoint.stores import stage_for
from compat.checkpoint.stores.stage import Manifest, SeekableStage, SequentialStage, Stage
from compat.checkpoint.tensors.storage import SourceFile, Storage


@contextlib.contextmanager
def shared_stage(output: Output, team: Team) -> Iterator[Stage]:
    """One stage for all ranks. The first of them claims it, commits it and clears it."""
    stage = stage_for(claim_of(output))

    def join(token: str) -> None:
        with writing_to(output.destination):
            if not stage.join(token):
                advice = "Give every rank the same destination, on a file system that they share."
                raise DestinationError("is not the place where the first rank writes", advice=advice)

    with contextlib.ExitStack() as stack:
        token = team.on_first(lambda: stack.enter_context(stage).token)
        team.run(lambda: None if team.is_first else join(token))
        yield stage
        team.on_first(stack.close)
    team.run(lambda: None if team.is_first else stage.see_commit())  # then any rank may look, delete or save again


def write_plan(
    output: Output,
    plan: OutputPlan,
    stage: Stage,
    team: Team,
    sources: Callable[[], list[Storage]],
    progress: bool = False,
) -> None:
    """Write, read back and commit. `sources` are checked before the commit, at no cost if all is read anyway."""
    numbered = plan.in_generation if stage.generation else None
    if numbered is not None:
        plan = team.run(functools.partial(numbered, stage.generation))
    reporting, is_shown = writing_to(stage.destination), progress and team.is_first
    team.on_first(lambda: reporting(require_fitting_neighbours)(output, plan))
    names, replaced = [file.name for file in plan.files], functools.partial(replaced_by, output, plan)
    manifest = Manifest(names, plan.size, replaced, is_numbered=numbered is not None)

    @reporting
    def finish() -> None:
        readback.require_as_planned(plan, staged_folder(stage, plan.files, checksums), checksums)
        stage.commit(manifest)

    team.on_first(reporting(lambda: stage.prepare(manifest)))
    if team.size > 1 and isinstance(stage, SeekableStage):
        checksums = _write_by_blocks(plan.files, stage, team, is_shown)
    else:  # only the rank that has sent a file can commit it
        checksums = team.run(reporting(lambda: write_alone(plan.files, stage, is_shown)) if team.is_first else list)
    check_storages_together(team.run(sources), team, is_shown)
    team.on_first(finish)


def write_alone(files: Sequence[PlannedFile], stage: Stage, progress: bool = False) -> Checksums:
    """Write files that no other rank writes to, in the way that the stage takes them."""
    total = sum(extent.tensor.nbytes for file in files for extent in file.extents)
    with progress_bar("converting", total, progress) as advance:
        if isinstance(stage, SequentialStage):
            return [send_file(file, stage.upload, advance) for file in files]
        assert isinstance(stage, SeekableStage)
        return writer.write_files(files, stage, advance)


def hand_over(file: PlannedFile, stage: Stage) -> list[int]:
    """Leave a file in the stage's scratch folder for another rank. Returns the checksums of its extents."""
    if isinstance(stage, SequentialStage):
        return send_file(file, stage.hand_over, unobserved)
    return write_alone([file], stage)[0]


def _write_by_blocks(files: Sequence[PlannedFile], stage: SeekableStage, team: Team, progress: bool) -> Checksums:
    """Each rank writes a consecutive share of the blocks. Only the first one gets the checksums."""
    has_several_machines = len(set(team.gather(socket.gethostname))) > 1
    reporting, checksums = writing_to(stage.destination), []

    def write_batch(batch: Sequence[PlannedFile]) -> Checksums:
        blocks = sorted(writer.blocks_of(batch), key=lambda block: (block.file, block.offset))
        our_blocks = share(blocks, lambda block: block.nbytes, team.index, team.size)

        def create() -> None:
            with writer.opened(batch, stage, create=True):
                pass

        def fill() -> dict[Block, int]:
            total = sum(block.nbytes for block in our_blocks)
            with writer.opened(batch, stage) as handles, progress_bar("converting", total, progress) as advance:
                return writer.write_blocks(batch, handles, our_blocks, advance)

        def frame() -> Checksums:
            with writer.opened(batch, stage) as handles:
                return writer.write_frames(batch, handles, written)

        team.on_first(reporting(create))
        written = {block: checksum for theirs in team.gather(reporting(fill)) for block, checksum in theirs.items()}
        if has_several_machines:
            team.run(reporting(lambda: _read_again(batch, stage, our_blocks, written)))
        return team.run(reporting(frame) if team.is_first else list)

    for batch in writer.batches(files):
        checksums += write_batch(batch)
    return checksums


def _read_again(
    planned: Sequence[PlannedFile], stage: Stage, blocks: Sequence[Block], written: dict[Block, int]
) -> None:
    """A network file system may write whole pages, and so undo what another machine wrote beside."""
    files = [SourceFile(stage.folder / file.name) for file in planned]
    for block in blocks:
        if crc32(files[block.file].read(block.offset, block.nbytes)) != written[block]:
            advice = "Convert on one machine: this file system does not let several write one file."
            raise DestinationError("does not read back as it was written", advice=advice)
