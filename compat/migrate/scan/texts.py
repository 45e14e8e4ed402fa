"""The files that are searched line by line: requirements, scripts, CI files, configs and notebooks."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from compat.migrate.scan.source import interpreter_line

ABOUT_INSTALLING = re.compile(r"depend|require|install|command|\b(deps|extras|sources|packages|scripts|tasks)\b")

_SETTINGS_FILES = ("pixi.toml", "pyproject.toml", "setup.cfg", "tox.ini")
_LIST_OF_REQUIREMENTS = re.compile(
    r"((requirements?|reqs)/[^/]*|(requirements?|constraints|\b(reqs|deps)\b)[^/]*)\.(txt|in|pip)$|/Pipfile$"
)
_SCRIPT = re.compile(
    r"(^|[._-])(dockerfile|containerfile|jenkinsfile|(gnu)?makefile|justfile|singularity|postbuild)($|[._-](?!md$|rst$))"
    r"|\.(sh|bash|zsh|bat|cmd|ps1|slurm|sbatch|pbs|mk|def|docker|ipynb|pyx|ya?ml)$|^\.?devcontainer\.json$",
    re.IGNORECASE,
)
_CONFIG_SUFFIXES = (".cfg", ".conf", ".gin", ".ini", ".json", ".json5", ".jsonc", ".jsonnet", ".libsonnet", ".toml")
_LARGEST_CONFIG = 2**20  # bytes. A larger file is data
_SHELL = re.compile(rb"\b(ba|da|k|z)?sh\b")
_COMMENT = re.compile(r"(^|\s)#.*|^\s*(//|::|@?rem\s).*", re.IGNORECASE)
_SECTION = re.compile(r"\s*\[+\s*(\w[^]]*)\]+\s*$")
_KEY = re.compile(r"""["']?([\w.-]+)["']?\s*[=:](?!=)""")
_NUMBERED = "§"  # no key of the notebook's own, whose text is cut down to ASCII
_JSON_STRING = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")(\s*:)?')


class Line(NamedTuple):
    """A line of text, with its number in the file."""

    number: int
    text: str


def is_config(path: Path) -> bool:
    """Whether a file may name classes for a framework to import, and installs nothing."""
    return path.suffix in _CONFIG_SUFFIXES and path.name not in _SETTINGS_FILES and not _SCRIPT.search(path.name)


def is_searched_as_text(path: Path) -> bool:
    """Whether a file that is not Python may install, run or name fairscale."""
    if is_config(path):
        return path.stat().st_size <= _LARGEST_CONFIG
    if path.name in _SETTINGS_FILES or _SCRIPT.search(path.name):
        return True
    return bool(_LIST_OF_REQUIREMENTS.search(path.absolute().as_posix()) or _SHELL.search(interpreter_line(path)))


def lines_of(path: Path, data: bytes) -> list[Line]:
    """The lines that can install or run something, with their comments. A broken notebook raises ValueError."""
    letters = re.sub(rb"[\0\x80-\xff]", b"", data)  # enough for byte order marks and UTF-16
    lines = [Line(number, text.decode()) for number, text in enumerate(letters.splitlines(), 1)]
    if letters.startswith(b'{"ok": false, "findings": '):
        return []  # a saved report of `audit`
    if path.suffix == ".ipynb":
        return _code_of_notebook(lines)
    return list(_about_installing(lines)) if path.name in _SETTINGS_FILES else lines


def without_comment(text: str) -> str:
    return _COMMENT.sub("", text)


def _about_installing(lines: list[Line]) -> Iterator[Line]:
    """The lines under a section or key that is about installing. Others name fairscale to sort imports, for example."""
    section = key = ""
    for line in lines:
        if header := _SECTION.match(without_comment(line.text)):
            section, key = header[1], ""
        elif entry := _KEY.match(line.text):
            key = entry[1]
        if ABOUT_INSTALLING.search(f"{section}.{key}"):
            yield line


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
        lambda match: match[0] if match[2] else f'{{"{_NUMBERED}": [{line.number}, {match[1]}]}}', line.text
    )
