"""The commands that install fairscale, in shell scripts, Dockerfiles, CI files and the like."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from compat.migrate.imports._source import Finding

INSTALLED_HERE = "fairscale is installed here. Install fairscale-compat instead."

_WORD = re.compile(r"""&&|[;|]|\$\{\w+[^}\s]*\}|\$\(\w+\)|[^\s"'`,;|&()\[\]\\]+""")
_SEPARATORS = ("&&", ";", "|")
_INSTALLER = re.compile(r"(?<![a-z])(pip|pipenv|uv|poetry|pdm|pixi|conda|(micro)?mamba)(?![a-z])", re.IGNORECASE)
_VERB = re.compile(r"(?<![a-z])(install|add|create|download|wheel|--with)(?![a-z])", re.IGNORECASE)
_OPTIONS_WITH_A_PLACE = ("-n", "--name", "-p", "--prefix", "-t", "--target", "-d", "--dest", "-w", "-f", "--find-links")
_PACKAGE = re.compile(
    r"(?!-)(.*(/|::|egg=))?fairscale(\.git)?/?($|[<>=!~@#$^])"
    r"|.*/fairscale/(archive|tarball|zipball)/|(.*/)?fairscale-[\d*][^/]*\.(tar\.gz|whl|zip)$",
    re.IGNORECASE,
)
_REPOSITORY = re.compile(r".*[/:].*/fairscale(\.git)?/?$", re.IGNORECASE)
_VARIABLE = re.compile(r"\$[{(]?(\w+)")
_ASSIGNMENT = re.compile(r"(?:^|[\s(])(?:for\s+)?(\w+)(?:\s*[+:?]?=|:\s|\s+in\s)(.*)")
_COMMENT = re.compile(r"(^|\s)#.*|^\s*(//|::|@?rem\s).*", re.IGNORECASE)
_CONTINUES = ("\\", " `", " ^", ",", "[", "(")  # in sh, PowerShell and cmd, and in a list of arguments
_YAML_ENTRY = re.compile(r"(?P<indent>[\s-]*)(?P<key>[\w.-]+:(\s+|$))?(?P<value>.*)")


class Line(NamedTuple):
    number: int
    text: str


class _Word(NamedTuple):
    line: int
    text: str


def without_comments(lines: Iterable[Line]) -> list[Line]:
    """The lines that have more than a comment. Docker allows a comment in the middle of a command."""
    return [Line(number, code) for number, text in lines if (code := _COMMENT.sub("", text).rstrip())]


def installs(lines: list[Line]) -> Iterator[Finding]:
    """A finding for each line that names fairscale in an installer's arguments, in a variable of theirs, or a clone."""
    variables = set()
    for command in _commands(lines):
        texts = [word.text for word in command]
        if "git" in texts and "clone" in texts:
            yield from (Finding(word.line, INSTALLED_HERE) for word in command if _REPOSITORY.match(word.text))
        for word in _packages(command):
            variables.update(_VARIABLE.findall(word.text))
            if _PACKAGE.match(word.text):
                yield Finding(word.line, INSTALLED_HERE)
    for number, text in lines:
        assignment = _ASSIGNMENT.search(text)
        if assignment and assignment[1] in variables and any(map(_PACKAGE.match, _WORD.findall(assignment[2]))):
            yield Finding(number, INSTALLED_HERE)


def _commands(lines: list[Line]) -> Iterator[list[_Word]]:
    command: list[_Word] = []
    for number, text in lines:
        for word in _WORD.findall(text):
            if word in _SEPARATORS:
                yield command
                command = []
            else:
                command.append(_Word(number, word))
        if not text.endswith(_CONTINUES):
            yield command
            command = []
    yield command


def _packages(command: list[_Word]) -> Iterator[_Word]:
    """The words after `pip install` or its like, which may be one word, as in `$PIP_INSTALL`."""
    has_installer = is_installing = False
    previous = ""
    for word in command:
        if is_installing and previous not in _OPTIONS_WITH_A_PLACE:
            yield word
        has_installer = has_installer or bool(_INSTALLER.search(word.text))
        is_installing = is_installing or (has_installer and bool(_VERB.search(word.text)))
        previous = word.text


def unfolded_yaml(lines: list[Line]) -> list[Line]:
    """The lines of a YAML file, with a backslash after each one that YAML joins with the next."""
    unfolded: list[Line] = []
    column, is_literal = None, False  # of the entry whose value has begun
    for line in lines:
        if column is not None and len(line.text) - len(line.text.lstrip()) > column:
            if not is_literal:
                unfolded[-1] = unfolded[-1]._replace(text=f"{unfolded[-1].text} \\")
        else:
            entry = _YAML_ENTRY.match(line.text)
            assert entry is not None
            is_literal = entry["value"].startswith("|")
            column = len(entry["indent"]) if entry["key"] else entry["indent"].rfind("-")
            if column < 0 or not entry["value"]:
                column = None
        unfolded.append(line)
    return unfolded
