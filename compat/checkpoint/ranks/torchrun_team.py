"""The workers of one torchrun, as a `Team`."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from datetime import timedelta

import torch.distributed as dist

from compat.checkpoint.errors import CheckpointError
from compat.checkpoint.ranks.group_team import GroupTeam
from compat.checkpoint.ranks.team import Team

_TIME_TO_JOIN = timedelta(minutes=5)


_TIME_TO_WAIT = timedelta(days=1)  # for a rank with a slower disk; torchrun itself notices one that dies


@contextlib.contextmanager
def torchrun_team(command: Sequence[str]) -> Iterator[Team]:
    """All workers, of which only the first then prints. Workers with different commands each work alone."""
    try:
        with _stdout_closed():  # some releases of gloo print a line for each connection, which would spoil `--json`
            dist.init_process_group("gloo", timeout=_TIME_TO_JOIN)
            team: Team = GroupTeam([dist.new_group(timeout=_TIME_TO_WAIT)])
    except RuntimeError as error:
        cause = f"cannot reach torchrun's other ranks ({str(error)[:200]})"
        raise CheckpointError(cause, advice="Run the command on every rank, or without torchrun.") from error
    with contextlib.ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        if len(set(team.gather(lambda: tuple(command)))) > 1:
            team = Team()
        if not team.is_first:
            nowhere = stack.enter_context(open(os.devnull, "w", encoding="utf-8"))
            stack.enter_context(contextlib.redirect_stdout(nowhere))
            stack.enter_context(contextlib.redirect_stderr(nowhere))
        yield team
        with contextlib.suppress(CheckpointError):
            team.run(sys.stderr.flush)  # torchrun ends all ranks when one fails, so they wait for the message


@contextlib.contextmanager
def _stdout_closed() -> Iterator[None]:
    """Also to C++ code, which `redirect_stdout` does not reach."""
    with open(os.dup(1), "wb") as real, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(real.fileno(), 1)
