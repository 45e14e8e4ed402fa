"""The arguments, the report and the exit status. Nothing here imports torch until the command runs."""

import argparse
import contextlib
import json
import math
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from compat.migrate.prove._verdict import NothingProved, ProofOutcome, ProofVerdict
from compat.migrate.terminal import say

_INTERRUPTED = 130
_EXAMPLES = """\
The exit status is 0 if the runs agree, and 1 if they differ or nothing was proved.

examples:
  python -m compat.migrate prove -- torchrun --nproc-per-node 2 train.py --save-dir {out}
  python -m compat.migrate prove --steps 10 --record fairscale-run.zip -- python -m package.train
  python -m compat.migrate prove --native 'python train_native.py' -- python train.py
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND..."
    parser.epilog, parser.formatter_class = _EXAMPLES, argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("program", nargs="+", metavar="COMMAND", help="what trains on fairscale; {out} becomes a fresh folder")
    add("--steps", type=_count, default=5, metavar="N", help="how many optimizer steps to compare (default: 5)")
    add("--native", type=_shell_line, metavar="'COMMAND'", help="a command on plain torch, to run in place of compat")
    add("--record", type=Path, metavar="FILE", help="keep fairscale's run here; if it exists, fairscale does not run")
    add("--atol", type=_tolerance, default=1e-6, metavar="A", help="the absolute tolerance (default: 1e-6)")
    add("--rtol", type=_tolerance, default=1e-5, metavar="R", help="the relative tolerance (default: 1e-5)")
    add("--json", action="store_true", help="print the verdict as one JSON object")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _tolerance(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a finite number of at least 0")


def _shell_line(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("the command is empty")
    return text


def run(arguments: argparse.Namespace) -> int:
    """Run the command. Progress and the program's own output go to stderr, and the verdict to stdout."""
    try:
        with _terminating_like_ctrl_c():
            verdict = _prove(arguments)
        status = 0 if verdict.outcome is ProofOutcome.SAME else 1
    except KeyboardInterrupt:
        verdict, status = NothingProved("it was interrupted").verdict, _INTERRUPTED
    say(sys.stdout, [json.dumps(verdict.to_dict())] if arguments.json else verdict.lines())
    return status


def _prove(arguments: argparse.Namespace) -> ProofVerdict:
    from compat.migrate.prove._launch import Launcher
    from compat.migrate.prove._proof import CommandProof

    try:
        with tempfile.TemporaryDirectory(prefix="compat-prove-", ignore_cleanup_errors=True) as scratch:
            launcher = Launcher(arguments.program, arguments.native)
            options = {name: getattr(arguments, name) for name in ("steps", "record", "atol", "rtol")}
            return CommandProof(
                launcher.launch, Path(scratch), is_native=arguments.native is not None, **options
            ).verdict()
    except OSError as error:
        return NothingProved(str(error), f"Snapshots need room in {tempfile.gettempdir()}, or set TMPDIR.").verdict


@contextlib.contextmanager
def _terminating_like_ctrl_c() -> Iterator[None]:
    """A job scheduler's SIGTERM and a closed terminal's SIGHUP then leave no snapshots behind either."""
    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]

    def interrupt(*_: object) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)  # a terminal and its shell each send one
        raise KeyboardInterrupt

    previous = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
