"""Find the strings by which code recognises a wrapper: its class's name, or its traces in a parameter's name.

Such code does not fail on plain torch. It takes its other branch.
"""

import ast
import re
from collections.abc import Iterator

from compat._tables.members import MEMBERS, OWNERS
from compat._tables.names import SHIMS
from compat._tables.successors import advice_for
from compat.migrate.scan.class_checks import is_compared_with_a_class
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
        if text in OWNERS - self._namesakes and is_compared_with_a_class(node, names):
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


def _advice_for_class(name: str) -> str:
    module = next(module for module, shims in SHIMS.items() if name in shims)
    return f"No class has this name on plain torch. {advice_for(f'{module}.{name}')}"
