"""Recognise a string by which code tells an object's class, as in `"fairscale" in type(model).__module__`.

Such code does not fail when the class comes from another library. It takes its other branch.
"""

import ast

from compat.migrate.scan.names import Names

_COMPARES_TEXT = ("startswith", "endswith", "match", "search")
_GIVES_A_CLASS = ("type", "getmodule")
_OF_A_CLASS = ("__class__", "__module__", "__name__", "__qualname__")


def is_compared_with_a_class(text: ast.expr, names: Names) -> bool:
    """Whether a string, alone or among others, is compared with the name or the module of a class."""
    while isinstance(collection := names.parent_of[text], ast.Tuple | ast.List | ast.Set):
        text = collection
    for user, _ in names.users_of(text):
        is_comparison = isinstance(user, ast.Compare) or names.called_name(user) in _COMPARES_TEXT
        if is_comparison and any(_asks_for_a_class(part, names) for part in _parts_of(user, names)):
            return True
    return False


def _parts_of(expression: ast.AST, names: Names) -> list[ast.AST]:
    """The nodes of an expression, and those of the values that were assigned to its variables."""
    parts = list(ast.walk(expression))
    for variable in [part for part in parts if isinstance(part, ast.Name)]:
        for binder in names.visible_binders(variable):
            if isinstance(assignment := names.parent_of[binder], ast.Assign):
                parts += ast.walk(assignment.value)
    return parts


def _asks_for_a_class(node: ast.AST, names: Names) -> bool:
    return names.called_name(node) in _GIVES_A_CLASS or getattr(node, "attr", "") in _OF_A_CLASS
