"""Start the user's command with the watcher in it, show its progress, and end it after its last step."""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from compat.migrate.prove._folder import RunFolder, Side
from compat.migrate.prove._rendezvous import remove_rendezvous_files
from compat.migrate.terminal import say
from compat.run import ALIAS_FOLDER

_HERE = Path(__file__).parent
_STDERR = 2
_SECONDS_BETWEEN_LOOKS = 0.05
_SECONDS_FOR_LATE_RANKS = 60  # after one has taken its last step. It then waits, and so may those that need it
_SECONDS_BEFORE_A_HINT = 60
_IF_IT_HANGS = (
    "If it hangs, its ranks may be waiting for each other, as they do when a killed run has left the file of a "
    "file:// rendezvous. Ctrl-C ends the proof."
)


class Launcher:
    """Starts the user's commands: `program` on fairscale and the shims, and the shell line `native` on plain torch."""

    def __init__(self, program: list[str], native: str | None) -> None:
        self._program, self._native = program, native

    def launch(self, run: RunFolder) -> int | None:
        """Fill a run's folder. The result is the command's exit status, or None if it had to be ended."""
        say(sys.stderr, [f"prove: starting the run on {run.side.value}"])
        keeper = subprocess.Popen(
            [sys.executable, _HERE / "_keeper.py", *self._command(run)],
            stdin=subprocess.PIPE,
            stdout=_STDERR,
            start_new_session=True,  # Ctrl-C is for `prove` alone to act on
        )
        try:
            return _follow(run, keeper)
        finally:
            keeper.communicate()  # which closes its stdin, and waits for it
            remove_rendezvous_files(run)

    def _command(self, run: RunFolder) -> list[str]:
        """The words that start a run, with its variables and with a fresh folder for `{out}`."""
        out = run.path / "out"
        out.mkdir()
        if run.side is Side.NATIVE and self._native is not None:
            words = ["sh", "-c", self._native.replace("{out}", shlex.quote(str(out)))]
        else:
            words = [word.replace("{out}", str(out)) for word in self._program]
            if "=" in words[0] and not words[0].partition("=")[0].isidentifier():
                words = ["sh", "-c", 'exec "$@"', "sh", *words]  # `env` would take ./lr=1/run.sh for a variable
        return ["env", *(f"{name}={value}" for name, value in _variables(run).items()), *words]


def _variables(run: RunFolder) -> dict[str, str]:
    """What a run has in its environment, besides all that `prove` has."""
    folders = [ALIAS_FOLDER] if run.side is Side.SHIMS else []
    folders.append(str(_HERE / "_site"))
    if inherited := os.environ.get("PYTHONPATH"):
        folders += [folder for folder in inherited.split(os.pathsep) if folder != ALIAS_FOLDER]
    variables = {"COMPAT_PROVE_FOLDER": str(run.path), "PYTHONPATH": os.pathsep.join(folders)}
    if run.is_seeded:
        variables["PYTHONHASHSEED"] = os.environ.get("PYTHONHASHSEED", "0")  # the order of a set of strings
    return variables


def _follow(run: RunFolder, keeper: subprocess.Popen[bytes]) -> int | None:
    """Show a run's progress. The result is its exit status, or None as soon as it should be ended."""
    shown = 0
    last_counts: list[int] = []
    last_change, has_hinted = time.monotonic(), False
    while True:
        status, counts = keeper.poll(), run.steps_by_rank()
        while shown < min(counts, default=0):
            shown += 1
            say(sys.stderr, [f"prove: {run.side.value} has taken {shown} of {run.steps} steps"])
        if counts != last_counts:
            last_counts, last_change = counts, time.monotonic()
        silence = time.monotonic() - last_change
        has_late_ranks = run.steps in counts and silence > _SECONDS_FOR_LATE_RANKS
        if shown == run.steps or has_late_ranks or run.note("error") or run.forbidden_use():
            return None
        if status is not None:
            return status
        if silence > _SECONDS_BEFORE_A_HINT and not has_hinted:
            say(sys.stderr, [f"prove: {run.side.value} has taken no step for {silence:.0f} s. {_IF_IT_HANGS}"])
            has_hinted = True
        time.sleep(_SECONDS_BETWEEN_LOOKS)
