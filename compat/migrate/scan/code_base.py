"""Read a code base, and list what each of its files says of fairscale and the shims."""

import argparse
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from compat.migrate.scan.files import find_files, is_copy_of_fairscale, is_python
from compat.migrate.scan.imported import imports_and_uses
from compat.migrate.scan.lookups import mentions_in_strings
from compat.migrate.scan.mentions import Mention, MentionKind, is_path_of_code, names_in_text
from compat.migrate.scan.names import Names
from compat.migrate.scan.requirements import requirements_in
from compat.migrate.scan.source import Source
from compat.migrate.scan.texts import Line, is_config, is_searched_as_text, lines_of, without_comment

_IGNORE = re.compile(rb"compat:\s*ignore\b")
_NAMES_A_PACKAGE = r"(?i:fairscale)|\bcompat\b"


class Problem(NamedTuple):
    """Why a file cannot be searched, and what to do."""

    line: int
    message: str


@dataclass
class ScannedFile:
    """One file of a code base, and what the scan learnt of it."""

    path: Path
    root: Path  # the argument that led to it
    data: bytes = b""
    problem: Problem | None = None
    is_copy_of_fairscale: bool = False  # it then stands for its whole folder
    source: Source | None = None  # if it is Python
    names: Names | None = None
    lines: list[Line] = field(default_factory=list)  # if it is searched as text, without the comments
    mentions: list[Mention] = field(default_factory=list)
    ignored_lines: set[int] = field(default_factory=set)  # those with the comment `compat: ignore`

    @property
    def is_script(self) -> bool:
        """Whether Python may be started on this file, which puts its folder onto the path."""
        return self.data.startswith(b"#!") or b"__main__" in self.data

    @property
    def text(self) -> str:
        """The file's ASCII letters, whatever its encoding."""
        return self.data.replace(b"\0", b"").decode("ascii", errors="ignore")


def add_paths(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", type=_existing_path, metavar="PATH", help="files, or folders to search")


def _existing_path(text: str) -> Path:
    if not (os.path.isfile(text) or os.path.isdir(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a file or folder")
    return Path(text)


def scan(roots: list[Path], telling_words: Collection[str] = ()) -> list[ScannedFile]:
    """The files that may have to do with fairscale, also by one of the words, and those that cannot be read."""
    files = _read(roots, re.compile("|".join([_NAMES_A_PACKAGE, *telling_words]).encode()))
    for file in files:
        if not file.data:
            continue
        if (is_config(file.path) or is_searched_as_text(file.path)) and not is_python(file.path):
            _search_text(file)
        else:
            _search_python(file)
        file.ignored_lines = {number for number, line in enumerate(file.data.splitlines(), 1) if _IGNORE.search(line)}
        file.mentions = [mention for mention in dict.fromkeys(file.mentions) if mention.line not in file.ignored_lines]
    return files


def _read(roots: list[Path], worth_reading: re.Pattern[bytes]) -> list[ScannedFile]:
    """The files under the roots whose bytes have a match, and an entry for each that cannot be read."""
    files: list[ScannedFile] = []

    def report(error: OSError) -> None:
        path = Path(error.filename)
        files.append(ScannedFile(path, path, problem=Problem(1, f"It cannot be read: {error.strerror}.")))

    candidates = []
    for root in roots:
        candidates += [(path, root) for path in find_files(root, report)]
    seen = set()
    for path, root in sorted(candidates, key=lambda pair: pair[0].is_symlink()):  # a file goes by its own name
        try:
            if path.name == "__init__.py" and is_copy_of_fairscale(path.parent):
                files.append(ScannedFile(path, root, is_copy_of_fairscale=True))
            elif (target := path.resolve()) not in seen:
                seen.add(target)
                data = path.read_bytes()
                may_pass_names_on = path.name == "__init__.py" and b"import" in data
                if may_pass_names_on or worth_reading.search(data.replace(b"\0", b"")):  # UTF-16 has zeros in it
                    files.append(ScannedFile(path, root, data))
        except OSError as error:
            error.filename = path
            report(error)
    return files


def _search_text(file: ScannedFile) -> None:
    try:
        lines = lines_of(file.path, file.data)
    except (ValueError, RecursionError):
        file.problem = Problem(1, "It may use fairscale, and is not valid JSON. Repair the notebook, and run again.")
        return
    is_a_config = is_config(file.path)
    if not (is_a_config and file.path.suffix == ".json"):
        lines = [Line(number, without_comment(text)) for number, text in lines]
    file.lines = lines
    for number, text in lines:
        for name in names_in_text(text):
            if is_path_of_code(name) or not is_a_config:
                file.mentions.append(Mention(number, MentionKind.TEXT, name))


def _search_python(file: ScannedFile) -> None:
    try:
        file.source = Source(file.data)
    except SyntaxError as error:
        cause = f"It may use fairscale, and does not parse: {' '.join(error.msg.rstrip('.').split())}."
        file.problem = Problem(error.lineno or 1, f"{cause} Fix it, or run this with the Python that it is for.")
        return
    file.names = Names(file.source.tree)
    file.mentions = [*imports_and_uses(file.names), *mentions_in_strings(file.names)]
    file.mentions += requirements_in(file.path, file.data, file.names)
