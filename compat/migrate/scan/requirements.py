"""The requirements that Python files state: in setup.py, in hubconf.py, and in the header of a script."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from compat.migrate.scan.mentions import Mention, MentionKind, names_in_text
from compat.migrate.scan.names import Names
from compat.migrate.scan.texts import ABOUT_INSTALLING, without_comment

_FILES_WITH_REQUIREMENTS = ("setup.py", "hubconf.py")
_SCRIPT_HEADER = re.compile(rb"^# /// script\n(#.*\n)+?# ///$", re.MULTILINE)  # of PEP 723


def requirements_in(path: Path, data: bytes, names: Names) -> Iterator[Mention]:
    """The requirements of a Python file that name fairscale or compat's distribution."""
    yield from _in_script_header(b"\n".join(data.splitlines()))
    if path.name in _FILES_WITH_REQUIREMENTS:
        yield from _in_strings(names)


def _in_script_header(data: bytes) -> Iterator[Mention]:
    if header := _SCRIPT_HEADER.search(data):
        first_line = data.count(b"\n", 0, header.start()) + 1
        for number, line in enumerate(header[0].splitlines(), first_line):
            text = without_comment(line.removeprefix(b"#").decode("ascii", errors="ignore"))
            yield from (Mention(number, MentionKind.TEXT, name) for name in names_in_text(text))


def _in_strings(names: Names) -> Iterator[Mention]:
    for node in names.nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and _may_be_required(node, names):
            for offset, text in enumerate(node.value.splitlines()):
                line = min(node.lineno + offset, node.end_lineno or node.lineno)
                yield from (Mention(line, MentionKind.TEXT, name) for name in names_in_text(text))


def _may_be_required(text: ast.Constant, names: Names) -> bool:
    """Whether a string is neither a docstring, the name of an extra, nor one of `setup`'s other arguments."""
    user = names.parent_of[text]
    if isinstance(user, ast.Expr | ast.Subscript) or (isinstance(user, ast.Dict) and text in user.keys):
        return False
    node: ast.AST | None = user
    while node is not None:
        parent = names.parent_of.get(node)
        if isinstance(node, ast.keyword) and node.arg and names.called_name(parent) == "setup":
            return bool(ABOUT_INSTALLING.search(node.arg))
        node = parent
    return True
