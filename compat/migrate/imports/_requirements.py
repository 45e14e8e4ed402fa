"""Where fairscale is declared as a requirement. The same files name it for other reasons, such as sorting imports."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from compat.migrate.imports._installs import Line
from compat.migrate.imports._names import Names
from compat.migrate.imports._source import Finding

_REQUIRED_HERE = "fairscale is required here. Require fairscale-compat instead."

_LIST_OF_REQUIREMENTS = re.compile(
    r"((requirements?|reqs)/[^/]*|(requirements?|constraints|\b(reqs|deps)\b)[^/]*)\.(txt|in|pip)$|/Pipfile$"
)
_SETTINGS_FILES = ("pixi.toml", "pyproject.toml", "setup.cfg", "tox.ini")
_REQUIREMENT = re.compile(
    r"""(^\s*(-\s+)?|["'/]|::|egg\s*=\s*|[:;,]\s+|\s\[\s*)fairscale(\.git)?\s*($|[\[<>=!~;@,"'\\\]]|--|\(?\d)"""
    r"|/fairscale(-\d[^/\s]*\.(tar\.gz|whl|zip)|/(archive|tarball|zipball)/)",
    re.IGNORECASE,
)
_ABOUT_REQUIREMENTS = re.compile(r"depend|require|\bdeps\b|\bextras\b|\buv\.sources")
_NAMES_OF_GROUPS = re.compile(r"(optional-dependencies|dev-dependencies|dependency-groups|extras?(_require)?)$")
_TOML_SECTION = re.compile(r"\s*\[+\s*(\w[^]]*)\]+$")
_INI_SECTION = re.compile(r"\[([^]]*)\]$")
_TOML_KEY = re.compile(r"""\s*["']?([\w.-]+)["']?\s*=(?!=)""")
_INI_KEY = re.compile(r"([\w.-]+)\s*[=:]")


def may_hold_requirements(path: Path) -> bool:
    return path.name in _SETTINGS_FILES or _LIST_OF_REQUIREMENTS.search(path.absolute().as_posix()) is not None


def requirements(path: Path, lines: list[Line]) -> Iterator[Finding]:
    """The findings in a file for which `may_hold_requirements` is true."""
    candidates = _in_settings(lines, is_toml=path.suffix == ".toml") if path.name in _SETTINGS_FILES else lines
    return (Finding(number, _REQUIRED_HERE) for number, text in candidates if _REQUIREMENT.search(text))


def _in_settings(lines: list[Line], *, is_toml: bool) -> Iterator[Line]:
    """The parts of lines whose section or key is about requirements."""
    section = key = ""
    for number, text in lines:
        value = text
        if header := (_TOML_SECTION if is_toml else _INI_SECTION).match(text):
            section, key = header[1].strip(), ""
            parent, _, name = section.rpartition(".")
            value = name if _keys_are_packages(parent) else ""  # as in [tool.poetry.dependencies.fairscale]
        elif entry := (_TOML_KEY if is_toml else _INI_KEY).match(text):
            key = entry[1]
            if not _keys_are_packages(section):
                value = text[entry.end() :]
        if _ABOUT_REQUIREMENTS.search(f"{section}.{key}"):
            yield Line(number, value)


def _keys_are_packages(section: str) -> bool:
    """Whether a section's keys are packages, as in Poetry's, and not settings or the names of extras."""
    is_poetry = section.startswith("tool.poetry.") and section.endswith("dependencies")
    return is_poetry or bool(_ABOUT_REQUIREMENTS.search(section) and not _NAMES_OF_GROUPS.search(section))


def requirements_in_yaml(path: Path, lines: list[Line]) -> Iterator[Finding]:
    """The findings in a conda environment or recipe."""
    keys = ("requirements", "outputs", "test") if path.stem == "meta" else ("dependencies", "requirements")
    key = ""
    for number, text in lines:
        value = text
        if entry := _INI_KEY.match(text):
            key, value = entry[1], text[entry.end() :]
        if key in keys and _REQUIREMENT.search(value):
            yield Finding(number, _REQUIRED_HERE)


def requirements_in_setup(names: Names) -> Iterator[Finding]:
    """The findings in a setup.py."""
    for node in names.nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and _may_be_required(node, names):
            for offset, text in enumerate(node.value.splitlines()):
                if _REQUIREMENT.search(text):
                    yield Finding(min(node.lineno + offset, node.end_lineno or node.lineno), _REQUIRED_HERE)


def _may_be_required(text: ast.Constant, names: Names) -> bool:
    """Whether a string is neither a docstring, the name of an extra, nor one of `setup`'s other arguments."""
    user = names.parent_of[text]
    if isinstance(user, ast.Expr | ast.Subscript) or (isinstance(user, ast.Dict) and text in user.keys):
        return False
    node: ast.AST | None = user
    while node is not None:
        parent = names.parent_of.get(node)
        if isinstance(node, ast.keyword) and node.arg and names.called_name(parent) == "setup":
            return bool(_ABOUT_REQUIREMENTS.search(node.arg))
        node = parent
    return True
