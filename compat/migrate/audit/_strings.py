"""Find the strings by which code recognises a wrapper: its class's name, or its traces in a parameter's name.

Such code does not fail on plain torch. It takes its other branch.
"""

import ast
import re
from collections.abc import Iterator

from compat._tables.members import MEMBERS, OWNERS
from compat._tables.names import SHIMS
from compat._tables.successors import advice_for
from compat.migrate.audit._calls import users_of
from compat.migrate.scan.code_base import ScannedFile
from compat.migrate.scan.mentions import COMPAT, FAIRSCALE
from compat.migrate.scan.names import Names

_FSDP = "FullyShardedDataParallel"
_IN_A_PARAMETERS_NAME = re.compile(r"(?<!\w)(_fpw_module|_fsdp_wrapped_module|flat_param)(?![a-z]|_[a-z])")


class StringSearch:
    """Searches the strings of a code base, but not for a wrapper that is gone and has a namesake there."""

    def __init__(self, files: list[ScannedFile], wrappers_in_use: set[str | None]) -> None:
        self._namesakes: set[str] = set()
        for file in files:
            if file.names is not None:
                self._namesakes.update(set(_other_classes(file.names)) - wrappers_in_use)

    def uses_in(self, file: ScannedFile) -> Iterator[tuple[int, str, str]]:
        """The line, the name and the advice for each such string."""
        if file.names is None:
            return
        for node in file.names.nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.lineno not in file.ignored_lines:
                yield from self._in_string(node, node.value, file.names)

    def _in_string(self, node: ast.Constant, text: str, names: Names) -> Iterator[tuple[int, str, str]]:
        if text in OWNERS - self._namesakes and _is_compared_with_a_class_name(node, names):
            yield node.lineno, text, _advice_for_class(text)
        if " " not in text and not isinstance(names.parent_of[node], ast.Expr):
            for name in _IN_A_PARAMETERS_NAME.findall(text):
                if name == "_fpw_module" or _FSDP not in self._namesakes:  # torch's first FSDP leaves the others too
                    yield node.lineno, name, MEMBERS[name].successor.advice


def _other_classes(names: Names) -> Iterator[str]:
    """The names of the classes that a file defines, and of all that it imports from another library."""
    for node in names.nodes:
        if isinstance(node, ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] not in (FAIRSCALE, COMPAT):
            yield from (alias.name for alias in node.names)


def _is_compared_with_a_class_name(text: ast.expr, names: Names) -> bool:
    while isinstance(collection := names.parent_of[text], ast.Tuple | ast.List | ast.Set):
        text = collection
    for user, _ in users_of(text, names):
        if isinstance(user, ast.Compare) or names.called_name(user) in ("startswith", "endswith"):
            parts = list(ast.walk(user))
            for variable in [part for part in parts if isinstance(part, ast.Name)]:
                for binder in names.visible_binders(variable):
                    if isinstance(assignment := names.parent_of[binder], ast.Assign):
                        parts += ast.walk(assignment.value)
            if any(_gives_a_class(part, names) for part in parts):
                return True
    return False


def _gives_a_class(node: ast.AST, names: Names) -> bool:
    return names.called_name(node) == "type" or getattr(node, "attr", "") in ("__class__", "__name__", "__qualname__")


def _advice_for_class(name: str) -> str:
    module = next(module for module, shims in SHIMS.items() if name in shims)
    return f"No class has this name on plain torch. {advice_for(f'{module}.{name}')}"
