"""The commands and their exit codes: 0 for done, 1 for a refusal or a difference, 2 for usage."""

import argparse
import contextlib
import json
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from compat.checkpoint.commands.conversion import convert_on
from compat.checkpoint.commands.description import describe
from compat.checkpoint.commands.run_reports import Entry, RunReport, refusal_of
from compat.checkpoint.commands.verification import compare
from compat.checkpoint.commands.whole_runs import convert_all, describe_all
from compat.checkpoint.errors import CheckpointError
from compat.checkpoint.options import Caller, Reading, called_from
from compat.checkpoint.ranks import torchrun
from compat.checkpoint.ranks.team import Team
from compat.checkpoint.stores import locate
from compat.checkpoint.stores.urls import without_credentials
from compat.migrate import audit, imports, prove, run_text, text
from compat.migrate.arguments import output_of, parse, reading_of, writing_of
from compat.migrate.streams import run_guarded

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    with called_from(Caller.SHELL):
        return run_guarded(lambda: _main(parse(sys.argv[1:] if argv is None else list(argv))))


def _main(arguments: argparse.Namespace) -> int:
    if arguments.command == "imports":
        return imports.run(arguments)
    if arguments.command == "audit":
        return audit.run(arguments)
    if arguments.command == "prove":
        return prove.run(arguments)
    if arguments.command != "convert" or not torchrun.started_this_process("compat.migrate"):
        return _report(arguments, Team())
    from compat.checkpoint.ranks.torchrun_team import torchrun_team  # it imports torch

    try:
        with torchrun_team(sys.argv[1:]) as team:
            return _report(arguments, team)
    except CheckpointError as error:
        _refuse(error, arguments)
        return 1


def _report(arguments: argparse.Namespace, team: Team) -> int:
    try:
        with _terminating_like_ctrl_c():
            result = _run(arguments, team)
    except CheckpointError as error:
        _refuse(error, arguments)
        return 1
    except MemoryError:
        _refuse(
            CheckpointError(
                "ran out of memory", file=without_credentials(arguments.source[0]), advice="Free some, and run again."
            ),
            arguments,
        )
        return 1
    except KeyboardInterrupt:
        _refuse(CheckpointError("interrupted", advice="No partial output is left."), arguments)
        return _INTERRUPTED
    ok = getattr(result, "ok", True)
    render = run_text.render if isinstance(result, RunReport) else text.render
    _print(json.dumps({"ok": ok, **result.to_dict()}) if arguments.json else render(result))
    return 0 if ok else 1


def _run(arguments: argparse.Namespace, team: Team) -> Any:
    reading = reading_of(arguments)
    if getattr(arguments, "all", False):
        return _run_all(arguments, reading, team)
    if arguments.command == "inspect":
        return describe(arguments.source, reading)
    if arguments.command == "verify":
        return compare(arguments.source, locate(arguments.dest), reading, writing_of(arguments))
    return convert_on(team, arguments.source, reading, output_of(arguments))


def _run_all(arguments: argparse.Namespace, reading: Reading, team: Team) -> RunReport:
    if arguments.command == "convert":
        return convert_all(team, arguments.source, reading, output_of(arguments), _announce)
    report = describe_all(arguments.source, reading)
    for entry in report.checkpoints:
        _show_refusal(entry)
    return report


def _announce(number: int, count: int, entry: Entry) -> None:
    print(run_text.progress_line(number, count, entry), file=sys.stderr, flush=True)
    _show_refusal(entry)


def _show_refusal(entry: Entry) -> None:
    if entry.refusal is not None:
        print(f"error: {entry.refusal['error']}", file=sys.stderr)


def _refuse(error: CheckpointError, arguments: argparse.Namespace) -> None:
    print(f"error: {error}", file=sys.stderr)
    if arguments.json:
        _print(json.dumps({"ok": False, **refusal_of(error)}))


def _print(output: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(output.encode(encoding, "backslashreplace").decode(encoding), flush=True)


@contextlib.contextmanager
def _terminating_like_ctrl_c() -> Iterator[None]:
    """A job scheduler's SIGTERM then leaves nothing behind either, and nor does a second Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {signal.SIGTERM: signal.signal(signal.SIGTERM, _interrupt_unless_cleaning_up)}
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores it
        previous[signal.SIGINT] = signal.signal(signal.SIGINT, _interrupt_unless_cleaning_up)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _interrupt_unless_cleaning_up(*_: object) -> None:
    error = sys.exc_info()[1]
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    if error is None:
        raise KeyboardInterrupt
