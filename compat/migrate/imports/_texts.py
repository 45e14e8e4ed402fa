"""The files that are searched as text and never rewritten: requirements, scripts, CI files, configs and notebooks."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from compat.migrate.imports._installs import Line, installs, unfolded_yaml, without_comments
from compat.migrate.imports._lookups import CLASS_KEYS, IMPORT_IN_TEXT
from compat.migrate.imports._requirements import may_hold_requirements, requirements, requirements_in_yaml
from compat.migrate.imports._source import Finding, interpreter_line

_YAML = (".yaml", ".yml")
_SCRIPT = re.compile(
    r"(^|[._-])(dockerfile|containerfile|jenkinsfile|(gnu)?makefile|justfile|singularity|postbuild)($|[._-](?!md$|rst$))"
    r"|\.(sh|bash|zsh|bat|cmd|ps1|slurm|sbatch|pbs|mk|def|docker)$|^\.?devcontainer\.json$",
    re.IGNORECASE,
)
_SHELL = re.compile(rb"\b(ba|da|k|z)?sh\b")
_CLASS_IN_CONFIG = re.compile(rf"""\b({"|".join(CLASS_KEYS)})["']?\s*:\s*["']?fairscale\.""")
_NUMBERED = "§"  # no key of the notebook's own, whose text is cut down to ASCII
_JSON_STRING = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")(\s*:)?')


def is_searched_as_text(path: Path) -> bool:
    if path.suffix in (".ipynb", ".pyx", *_YAML) or may_hold_requirements(path) or _SCRIPT.search(path.name):
        return True
    return _SHELL.search(interpreter_line(path)) is not None


def findings_in_text(path: Path, data: bytes) -> Iterator[Finding]:
    letters = re.sub(rb"[\0\x80-\xff]", b"", data)  # enough for byte order marks and UTF-16
    lines = [Line(number, text.decode()) for number, text in enumerate(letters.splitlines(), 1)]
    if path.suffix == ".ipynb":
        try:
            lines = _code_of_notebook(lines)
        except (ValueError, RecursionError):
            yield Finding(1, "It mentions fairscale and is not valid JSON. Repair the notebook, and run again.")
            return
    lines = without_comments(lines)
    if path.suffix in _YAML:
        yield from requirements_in_yaml(path, lines)
        yield from _classes_in_config(lines)
        lines = unfolded_yaml(lines)
    elif may_hold_requirements(path):
        yield from requirements(path, lines)
    yield from installs(lines)
    for number, text in lines:
        if IMPORT_IN_TEXT.search(text) and (path.suffix in (".ipynb", ".pyx") or not _is_prose(text)):
            kind = path.suffix or path.name
            yield Finding(number, f"{kind} files are not rewritten. Change this import to compat by hand.")


def _is_prose(text: str) -> bool:
    """Whether a line of a script or a config is neither Python nor a call of it."""
    return not re.search(r"python.*\s-c\s|^\s*(import\s+fairscale[\w.]*(\s+as\s+\w+)?$|from\s+[\w.]+\s+import\s)", text)


def _classes_in_config(lines: list[Line]) -> Iterator[Finding]:
    for number, text in lines:
        if _CLASS_IN_CONFIG.search(text):
            yield Finding(number, "A class of fairscale's is imported by name here. Change it to compat by hand.")


def _code_of_notebook(lines: list[Line]) -> list[Line]:
    """The lines of the code cells, each with its line in the file. Outputs and prose are left out."""
    code: list[Line] = []

    def collect(item: dict[str, Any]) -> Any:
        if _NUMBERED in item:
            return Line(*item[_NUMBERED])
        if getattr(item.get("cell_type"), "text", "code") == "code":
            source = item.get("source", item.get("input"))
            for piece in source if isinstance(source, list) else [source]:
                if isinstance(piece, Line):
                    code.extend(Line(piece.number, text) for text in piece.text.splitlines())
        return item

    json.loads("\n".join(map(_with_numbered_strings, lines)), object_hook=collect)
    return code


def _with_numbered_strings(line: Line) -> str:
    """A line of JSON in which each string, unless it is a key, has become `{_NUMBERED: [line number, string]}`."""
    return _JSON_STRING.sub(
        lambda found: found[0] if found[2] else f'{{"{_NUMBERED}": [{line.number}, {found[1]}]}}', line.text
    )
