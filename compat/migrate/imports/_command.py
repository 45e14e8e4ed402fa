"""The arguments, the report and the exit status."""

import argparse
import sys
from collections.abc import Iterator
from typing import TextIO

from compat.migrate.imports._patch import patch_of
from compat.migrate.imports._review import ImportFinding
from compat.migrate.imports._revisions import Revision, revise
from compat.migrate.imports._writing import overwrite
from compat.migrate.scan.code_base import add_paths
from compat.migrate.terminal import counted, say

_EXAMPLES = """\
The exit status is 1 if something needs a person or --check finds changes, and otherwise 0.

examples:
  python -m compat.migrate imports . --diff
  python -m compat.migrate imports src/ train.py
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _EXAMPLES, argparse.RawDescriptionHelpFormatter
    add_paths(parser)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="write nothing, and exit with 1 if a file would change")
    mode.add_argument("--diff", action="store_true", help="write nothing, and print a patch for `git apply -p0`")


def run(arguments: argparse.Namespace) -> int:
    """Run the command. Its exit status is 1 if something needs a person or `--check` found changes."""
    files = revise(arguments.paths)
    writes = not (arguments.check or arguments.diff)
    if writes:
        for file in files:  # all before the first line is printed, which fails under `| head`
            _apply(file)
    changed = [file for file in files if file.new is not None]
    verb = "rewrote" if writes else "would rewrite"
    report = [*_findings(files), _summary(verb, files)]
    if not arguments.diff:
        say(sys.stdout, [*(f"{verb} {file.path}" for file in changed), *report])
    elif changed:
        patch, command = patch_of(changed)
        _show_patch(sys.stdout, patch)
        say(sys.stderr, [*report, f"To apply the patch, save it as FILE and run: {command}"])
    else:
        say(sys.stderr, report)
    return int(any(file.findings for file in files) or (arguments.check and bool(changed)))


def _apply(file: Revision) -> None:
    """Write a revision. If that fails, it becomes an obstacle."""
    try:
        if file.new is not None:
            overwrite(file.path, file.old, file.new)
    except OSError as error:
        file.new = None
        file.obstacles.add(ImportFinding(1, f"It cannot be written: {error.strerror}."))


def _findings(files: list[Revision]) -> Iterator[str]:
    for file in files:
        for line, message in sorted(file.findings):
            first, *rest = message.split("\n")
            yield from (f"{file.path}:{line}: {first}", *rest)


def _summary(verb: str, files: list[Revision]) -> str:
    summary = f"{verb.capitalize()} {counted(sum(file.new is not None for file in files), 'file')}."
    if findings := sum(len(file.findings) for file in files):
        summary += f" {counted(findings, 'place')} to change by hand."
    if held_back := sum(bool(file.obstacles) for file in files):
        summary += f" {counted(held_back, 'file')} left unchanged until then."
    return summary


def _show_patch(stream: TextIO, patch: bytes) -> None:
    """Write the exact bytes to a file or a pipe, and harmless text to a terminal or a notebook."""
    if hasattr(stream, "buffer") and not stream.isatty():
        stream.flush()
        stream.buffer.write(patch)
        stream.flush()
    else:
        say(stream, [line.decode(errors="backslashreplace").expandtabs() for line in patch.splitlines()])
