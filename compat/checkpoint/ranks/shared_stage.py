"""One staging folder for all ranks. The first of them locks it, commits it and clears it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from compat.checkpoint.errors import DestinationError
from compat.checkpoint.outputs.staging import Stage
from compat.checkpoint.ranks.team import Team


@contextlib.contextmanager
def shared_stage(destination: Path, overwrite: bool, team: Team) -> Iterator[Stage]:
    stage = Stage(destination, overwrite)

    def require_visible() -> None:
        if not stage.folder.is_dir():
            raise DestinationError(
                "is not the place where the first rank writes",
                file=destination,
                advice="Give every rank the same destination, on a file system that they share.",
            )

    with contextlib.ExitStack() as stack:
        team.run(lambda: stack.enter_context(stage) if team.is_first else None)
        team.run(require_visible)
        yield stage
