"""The commands' arguments."""

import argparse
import contextlib
from collections.abc import Callable
from typing import Any

import compat
from compat.checkpoint.errors import CheckpointError
from compat.checkpoint.options import OPTIONS, Option, Reading, Takes, Writing, options_of
from compat.checkpoint.outputs.formats import FORMATS, Output
from compat.checkpoint.stores import locate
from compat.migrate import audit, imports, prove

_SOURCE_HELP = "a folder, a plain .tar, a glob or files, by path or URL; one shard brings in its siblings"
_HELP_IN_VERIFY = {
    "format": "which output to compare, where DEST holds several",
    "config": "as it was given to convert",
}
_OVERVIEW_EXAMPLES = """\
examples:
  python -m compat.migrate convert run/step_500/ -o model.safetensors
  python -m compat.migrate imports . --diff
  python -m compat.migrate audit .
  python -m compat.migrate prove -- torchrun --nproc-per-node 2 train.py
"""
_EXAMPLES = {
    "inspect": """\
examples:
  python -m compat.migrate inspect run/step_500/
  python -m compat.migrate inspect s3://bucket/run --all --json
""",
    "convert": """\
examples:
  python -m compat.migrate convert run/step_500/ -o model.safetensors
  python -m compat.migrate convert run/step_500/ -o with-optimizer.pt --model net.py:build
  python -m compat.migrate convert run/step_500/ -o tuned --format transformers --config published-model/
  python -m compat.migrate convert llama-2-70b/ -o two-parts --format meta --parts 2
  python -m compat.migrate convert run/ --all -o 'out/{name}.safetensors' --dtype bfloat16
""",
    "verify": """\
examples:
  python -m compat.migrate verify run/step_500/ model.safetensors
  python -m compat.migrate verify run/step_500/ tuned --config published-model/
""",
}


def reading_of(arguments: argparse.Namespace) -> Reading:
    options = {option.name: getattr(arguments, option.name) for option in options_of(Reading)}
    return Reading(**{**options, "rename": _renames(arguments.rename or [])})


def writing_of(arguments: argparse.Namespace) -> Writing:
    return Writing(**{option.name: getattr(arguments, option.name, option.default) for option in options_of(Writing)})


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
    return Output.choose(locate(arguments.dest), writing_of(arguments))


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m compat.migrate",
        description="Move from fairscale to native torch.",
        epilog=_OVERVIEW_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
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
    for name, examples in _EXAMPLES.items():
        commands.choices[name].epilog = examples
        commands.choices[name].formatter_class = argparse.RawDescriptionHelpFormatter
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
    for name, help in _HELP_IN_VERIFY.items():
        _add_option(parser.add_argument, OPTIONS[name]._replace(help=help))


def _add_writing(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("writing").add_argument
    add("-o", "--output", dest="dest", required=True, metavar="DEST", help="the file or folder to write")
    for option in options_of(Writing):
        _add_option(add, option)


def _add_reading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading").add_argument
    for option in options_of(Reading):
        _add_option(add, option)


def _add_option(add: Callable[..., object], option: Option) -> None:
    settings: dict[str, Any]
    if option.takes is Takes.NOTHING:
        settings = {"action": "store_false" if option.default else "store_true"}
    elif option.name == "format":
        settings = {"choices": FORMATS}
    elif option.takes in (Takes.TEXT, Takes.NUMBER):
        settings = {"metavar": option.metavar, "type": int if option.takes is Takes.NUMBER else str}
    else:
        settings = {"metavar": option.metavar, "action": "append"}
    add(option.flag, dest=option.name, help=option.help, **settings)
