"""The arguments, the report and the exit status."""

import argparse
import json
import os
import sys
from pathlib import Path

from compat.checkpoint.commands.run_reports import refusal_of
from compat.checkpoint.errors import MissingError
from compat.migrate.audit._findings import AuditFinding, audit
from compat.migrate.terminal import counted, say

_EXAMPLES = """\
The exit status is 0 if nothing is found, and otherwise 1. A line with the comment `compat: ignore` is passed over.

examples:
  python -m compat.migrate audit .
  python -m compat.migrate audit src/ requirements.txt --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _EXAMPLES, argparse.RawDescriptionHelpFormatter
    parser.add_argument("paths", nargs="+", metavar="PATH", help="files, or folders to search")
    parser.add_argument("--json", action="store_true", help="print the findings as one JSON object")


def run(arguments: argparse.Namespace) -> int:
    for path in arguments.paths:
        if not (os.path.isfile(path) or os.path.isdir(path)):
            error = MissingError("is not a file or folder", file=path, advice="Name the code to search.")
            say(sys.stderr, f"error: {error}".splitlines())
            if arguments.json:
                say(sys.stdout, [json.dumps({"ok": False, **refusal_of(error)})])
            return 1
    findings = audit([Path(path) for path in arguments.paths])
    if arguments.json:
        say(sys.stdout, [json.dumps({"ok": not findings, "findings": [finding._asdict() for finding in findings]})])
    else:
        lines = [f"{file}:{line}: {name}: {advice}" for file, line, name, advice in findings]
        say(sys.stdout, [*lines, _summary(findings)])
    return 1 if findings else 0


def _summary(findings: list[AuditFinding]) -> str:
    if not findings:
        return "Nothing of fairscale or the shims is left. To check the training: prove --native 'NEW' -- OLD"
    files = {finding.file for finding in findings}
    return f"{counted(len(findings), 'finding')} in {counted(len(files), 'file')}."
