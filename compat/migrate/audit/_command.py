"""The arguments, the report and the exit status."""

import argparse
import json
import sys

from compat.migrate.audit._findings import Finding, audit
from compat.migrate.scan.code_base import add_paths
from compat.migrate.terminal import counted, say

_EXAMPLES = """\
The exit status is 0 if nothing is found, and otherwise 1. A line with the comment `compat: ignore` is passed over.

examples:
  python -m compat.migrate audit .
  python -m compat.migrate audit src/ requirements.txt --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _EXAMPLES, argparse.RawDescriptionHelpFormatter
    add_paths(parser)
    parser.add_argument("--json", action="store_true", help="print the findings as one JSON object")


def run(arguments: argparse.Namespace) -> int:
    findings = audit(arguments.paths)
    if arguments.json:
        say(sys.stdout, [json.dumps({"ok": not findings, "findings": [finding._asdict() for finding in findings]})])
    else:
        lines = [f"{file}:{line}: {name}: {advice}" for file, line, name, advice in findings]
        say(sys.stdout, [*lines, _summary(findings)])
    return 1 if findings else 0


def _summary(findings: list[Finding]) -> str:
    if not findings:
        return "Nothing of fairscale or the shims is left. To check the training: prove --native 'NEW' -- OLD"
    files = {finding.file for finding in findings}
    return f"{counted(len(findings), 'finding')} in {counted(len(files), 'file')}."
