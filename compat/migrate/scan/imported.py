"""Where Python code imports fairscale or compat, what it reaches through them, and where it reads their version."""

import ast
from collections.abc import Iterator
from typing import TypeGuard

from compat.migrate.scan.mentions import COMPAT, FAIRSCALE, Mention, MentionKind, within_package
from compat.migrate.scan.names import Names

_PACKAGES = (FAIRSCALE, COMPAT)
_VERSIONS = ("__version__", "__version_tuple__")
_SHOWS_TEXT = ("print", "debug", "info", "warn", "warning", "error", "log")
_FORMATS = ("format", "join", "split", "str")
_BUILDS_TEXT = (ast.JoinedStr, ast.FormattedValue, ast.BinOp, ast.Tuple, ast.keyword, ast.Attribute)
_TESTS_PRESENCE = (ast.Compare, ast.UnaryOp, ast.If, ast.While, ast.Assert, ast.Delete, ast.Expr)


def imports_and_uses(names: Names) -> Iterator[Mention]:
    """The imports of fairscale or compat in a file, and the uses of what they bind."""
    for node in names.nodes:
        if isinstance(node, ast.alias):
            yield from _of_import(node, names)
        elif _is_read(node) and not isinstance(names.parent_of[node], ast.Attribute):
            yield from _of_expression(node, names)


def _is_read(node: ast.AST) -> TypeGuard[ast.Attribute | ast.Name]:
    """Whether a node is a chain of attributes, or a name that is not being assigned."""
    return isinstance(node, ast.Attribute) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))


def _of_import(alias: ast.alias, names: Names) -> Iterator[Mention]:
    statement = names.parent_of[alias]
    path = alias.name
    if isinstance(statement, ast.ImportFrom):
        path = f"{'.' * statement.level}{statement.module}.{alias.name}".removesuffix(".*")
    if path.partition(".")[0] in _PACKAGES:
        # Another module may take an imported version from this one, so the import itself counts.
        yield Mention(alias.lineno, MentionKind.VERSION if _is_version(path) else MentionKind.IMPORT, path)


def _of_expression(expression: ast.Attribute | ast.Name, names: Names) -> Iterator[Mention]:
    """The mentions in a name, or in a whole chain of attributes."""
    paths = {path for path in names.origins(expression) if path.partition(".")[0] in _PACKAGES}
    for path in paths | _version_through_other_module(expression):
        if _is_version(path):
            kind = MentionKind.VERSION_SHOWN if _is_only_shown(expression, names) else MentionKind.VERSION
            yield Mention(expression.lineno, kind, ".".join(path.split(".")[:2]))
        elif path == FAIRSCALE and _is_handed_on(expression, names):
            yield Mention(expression.lineno, MentionKind.VERSION, path)
        elif isinstance(expression, ast.Attribute) or not names.is_bound(expression):  # or a star import brought it
            yield Mention(expression.lineno, MentionKind.USE, path)


def _is_version(path: str) -> bool:
    return within_package(path).partition(".")[0] in _VERSIONS


def _version_through_other_module(expression: ast.expr) -> set[str]:
    """The version in `optional.fairscale.__version__`, or behind a `fairscale` that another module has imported."""
    while isinstance(expression, ast.Attribute):
        owner = getattr(expression.value, "attr", getattr(expression.value, "id", None))
        if expression.attr in _VERSIONS and owner == FAIRSCALE:
            return {f"{FAIRSCALE}.{expression.attr}"}
        expression = expression.value
    return set()


def _is_only_shown(value: ast.AST, names: Names) -> bool:
    """Whether a value goes into a line that is printed or logged, and nowhere else."""
    user = names.parent_of[value]
    while isinstance(user, _BUILDS_TEXT) or names.called_name(user) in _FORMATS:
        user = names.parent_of[user]
    if names.called_name(user) in _SHOWS_TEXT:
        user = names.parent_of[user]
    return isinstance(user, ast.Expr)


def _is_handed_on(module: ast.expr, names: Names) -> bool:
    """Whether the package itself goes where it cannot be followed, so that anything may read its version."""
    user = names.parent_of[module]
    if isinstance(user, ast.Assign):
        return not all(isinstance(target, ast.Name) for target in user.targets)
    if isinstance(user, ast.BoolOp):
        return _is_handed_on(user, names)
    if isinstance(user, ast.IfExp):
        return user.test is not module
    if isinstance(user, ast.Call) and names.called_name(user) in ("getattr", "hasattr", "setattr"):
        attribute = user.args[1] if len(user.args) > 1 else None
        return not isinstance(attribute, ast.Constant) or "version" in str(attribute.value)
    return not isinstance(user, _TESTS_PRESENCE)
