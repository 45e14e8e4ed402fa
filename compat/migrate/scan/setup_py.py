"""The requirements in a setup.py."""

import ast
from collections.abc import Iterator

from compat.migrate.scan.mentions import Kind, Mention, names_in_text
from compat.migrate.scan.names import Names
from compat.migrate.scan.texts import ABOUT_INSTALLING


def requirements_in_setup(names: Names) -> Iterator[Mention]:
    for node in names.nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and _may_be_required(node, names):
            for offset, text in enumerate(node.value.splitlines()):
                line = min(node.lineno + offset, node.end_lineno or node.lineno)
                yield from (Mention(line, Kind.TEXT, name) for name in names_in_text(text))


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
