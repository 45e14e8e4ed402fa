"""Arguments and exit codes: 0 for done, 1 for a refusal or a difference, 2 for usage."""

import argparse
import contextlib
import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from typing import Any

import compat
from compat import checkpoint
from compat.checkpoint.commands.conversion import convert_on
from compat.checkpoint.errors import CheckpointError
from compat.checkpoint.options import Reading
from compat.checkpoint.outputs.format import Writing
from compat.checkpoint.outputs.formats import FORMATS, Output
from compat.checkpoint.ranks import torchrun
from compat.checkpoint.ranks.team import Team
from compat.checkpoint.stores import Location, locate
from compat.checkpoint.tensors.dtypes import cast_target
from compat.migrate import imports, text

_INTERRUPTED = 130
_SOURCE_HELP = "a folder, a glob or files; one shard brings in its siblings"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(sys.argv[1:] if argv is None else list(argv))
    if arguments.command == "imports":
        return imports.run(arguments)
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
            CheckpointError("ran out of memory", file=arguments.source[0], advice="Free some, and run again."),
            arguments,
        )
        return 1
    except KeyboardInterrupt:
        _refuse(CheckpointError("interrupted", advice="No partial output is left."), arguments)
        return _INTERRUPTED
    ok = getattr(result, "ok", True)
    _print(json.dumps({"ok": ok, **result.to_dict()}) if arguments.json else text.render(result))
    return 0 if ok else 1


def _run(arguments: argparse.Namespace, team: Team) -> Any:
    reading = {option.name: getattr(arguments, option.name) for option in fields(Reading)}
    if arguments.command == "inspect":
        return checkpoint.inspect(arguments.source, **reading)
    if arguments.command == "verify":
        return checkpoint.verify(arguments.source, arguments.dest, **reading)
    destination = locate(arguments.dest)
    output = _output(arguments, destination)
    return convert_on(team, arguments.source, destination, Reading(**reading), output, arguments.overwrite)


def _output(arguments: argparse.Namespace, destination: Location) -> Output:
    writing = {option.name: getattr(arguments, option.name) for option in fields(Writing)}
    return Output.choose(destination, arguments.format, **writing)


def _refuse(error: CheckpointError, arguments: argparse.Namespace) -> None:
    print(f"error: {error}", file=sys.stderr)
    if arguments.json:
        parts = {"file": error.file, "cause": error.cause, "details": error.details, "next_step": error.advice}
        _print(json.dumps({"ok": False, "error": str(error), "type": type(error).__name__, **parts}))


def _print(output: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(output.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # as with `| head`; Python would complain again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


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


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m compat.migrate", description="Move from fairscale to native torch."
    )
    parser.add_argument("--version", action="version", version=f"compat {compat.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, *adders: Callable[[argparse.ArgumentParser], None]) -> None:
        own = commands.add_parser(
            name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.", allow_abbrev=False
        )
        for add in adders:
            add(own)

    command("inspect", "explain a checkpoint, and say what to run next", _add_source, _add_reading)
    command("convert", "convert a checkpoint to pt, safetensors or dcp", _add_source, _add_writing, _add_reading)
    command("verify", "compare a source with an output, to the bit", _add_source, _add_dest, _add_reading)
    command("imports", "rewrite fairscale imports to compat", imports.add_arguments)
    if not argv or argv[0] not in commands.choices or argv[0] == "imports":
        return parser.parse_args(argv)
    own = commands.choices[argv[0]]
    arguments = own.parse_intermixed_args(argv[1:], argparse.Namespace(command=argv[0]))
    try:
        if arguments.dtype is not None:
            cast_target(arguments.dtype)
        if arguments.command == "convert":
            with contextlib.suppress(CheckpointError):  # it is raised again by the run, and reported as a refusal
                _output(arguments, locate(arguments.dest))
    except ValueError as error:
        own.error(str(error))
    return arguments


def _add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="+", metavar="SOURCE", help=_SOURCE_HELP)
    parser.add_argument("--json", action="store_true", help="print one JSON object on stdout")


def _add_dest(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dest", metavar="DEST", help="the output of convert")


def _add_writing(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("writing").add_argument
    add("-o", "--output", dest="dest", required=True, metavar="DEST", help="the file or folder to write")
    add("--format", choices=FORMATS, help="default: by the suffix of DEST, and dcp without a known one")
    add("--keep-layout", action="store_true", help="keep the source's own envelope, for the framework that wrote it")
    add(
        "--max-shard-size", metavar="SIZE", help="write a folder of safetensors files of at most this size, such as 5GB"
    )
    add("--overwrite", action="store_true", help="replace DEST once the new one is complete")


def _add_reading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading").add_argument
    add("--model", metavar="FILE.py:NAME", help="or MODULE:NAME; NAME() returns the plain model or (model, optimizer)")
    add("--key", metavar="PATH", help="which model, where a file holds several, such as generator.weights")
    add("--optimizer-key", metavar="PATH", help="which optimizer, where a file holds several")
    add("--weights-only", action="store_true", help="leave out the optimizer state")
    add("--dtype", help="cast floating-point weights to float64, float32, float16 or bfloat16")
    add("--tensor-parallel", metavar="llama|opt|PLAN.json", help="how to merge tensor-parallel parts")
    add("--keep-experts", action="store_true", help="keep every rank's experts, under names of their own")
