"""The commands' arguments."""

import argparse
import contextlib
from collections.abc import Callable
from dataclasses import fields

import compat
from compat.checkpoint.errors import CheckpointError
from compat.checkpoint.options import Reading
from compat.checkpoint.outputs.format import Writing
from compat.checkpoint.outputs.formats import FORMATS, Output
from compat.checkpoint.stores import locate
from compat.migrate import audit, imports, prove

_SOURCE_HELP = "a folder, a plain .tar, a glob or files, by path or URL; one shard brings in its siblings"
_CONFIG = "KEY=VALUE|FILE.json"


def reading_of(arguments: argparse.Namespace) -> Reading:
    options = {option.name: getattr(arguments, option.name) for option in fields(Reading)}
    return Reading(**{**options, "rename": _renames(arguments.rename or [])})


def _renames(rules: list[str]) -> dict[str, str]:
    renames: dict[str, str] = {}
    for rule in rules:
        pattern, equals, text = rule.rpartition("=")  # a pattern may have one too, as in (?=...)
        if not equals:
            raise ValueError(f"--rename takes PATTERN=TEXT, as in 'backbone.=', and not {rule!r}")
        if renames.setdefault(pattern, text) != text:
            raise ValueError(f"--rename has two replacements for {pattern!r}")
    return renames


def output_of(arguments: argparse.Namespace) -> Output:
    writing = {option.name: getattr(arguments, option.name) for option in fields(Writing)}
    return Output.choose(locate(arguments.dest), arguments.format, **writing)


def parse(argv: list[str]) -> argparse.Namespace:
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

    command("inspect", "explain a checkpoint, and say what to run next", _add_source, _add_all, _add_reading)
    command("convert", "convert a checkpoint, and verify the result", _add_source, _add_all, _add_writing, _add_reading)
    command("verify", "compare a source with an output, to the bit", _add_source, _add_dest, _add_reading)
    command("imports", "rewrite fairscale imports to compat", imports.add_arguments)
    command("audit", "list what stands between a code base and plain torch", audit.add_arguments)
    command("prove", "run a command on fairscale and on its successor, and compare the steps", prove.add_arguments)
    if not argv or argv[0] not in commands.choices or argv[0] in ("imports", "audit", "prove"):
        return parser.parse_args(argv)
    own = commands.choices[argv[0]]
    arguments = own.parse_intermixed_args(argv[1:], argparse.Namespace(command=argv[0]))
    try:
        reading_of(arguments)
        if arguments.command == "convert":
            if arguments.all and "{name}" not in arguments.dest:
                raise ValueError("with --all, DEST needs {name} in it, as in -o 'out/{name}.safetensors'")
            with contextlib.suppress(CheckpointError):  # it is raised again by the run, and reported as a refusal
                output_of(arguments)
    except ValueError as error:
        own.error(str(error))
    return arguments


def _add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="+", metavar="SOURCE", help=_SOURCE_HELP)
    parser.add_argument("--json", action="store_true", help="print one JSON object on stdout")


def _add_all(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="every checkpoint under SOURCE; a DEST has {name} in it")


def _add_dest(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dest", metavar="DEST", help="the output of convert")
    parser.add_argument("--config", action="append", metavar=_CONFIG, help="as it was given to convert")


def _add_writing(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("writing").add_argument
    add("-o", "--output", dest="dest", required=True, metavar="DEST", help="the file or folder to write")
    add("--format", choices=FORMATS, help="default: by the suffix of DEST, and dcp without a known one")
    add("--keep-layout", action="store_true", help="keep the source's own envelope, for the framework that wrote it")
    add(
        "--max-shard-size", metavar="SIZE", help="write a folder of safetensors files of at most this size, such as 5GB"
    )
    add("--bare", action="store_true", help="only the weights, as a stock save of the state dict has them")
    add("--parts", type=int, metavar="N", help="cut into N tensor-parallel parts, with --format meta or --keep-layout")
    add("--config", action="append", metavar=_CONFIG, help="the output's config, or entries that override the derived")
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
    add("--include", action="append", metavar="GLOB", help="keep only the tensors whose names in the source match")
    add("--exclude", action="append", metavar="GLOB", help="leave out the tensors whose names in the source match")
    add("--rename", action="append", metavar="PATTERN=TEXT", help="replace a regular expression at the start of names")
