"""Where the name that `import fairscale` binds matters to other files, so that it has to stay."""

import ast
import os
import re
from collections.abc import Iterator
from pathlib import Path

from compat.migrate.scan.files import users_compat
from compat.migrate.scan.names import Names

_ANY_MODULE = "*"
_PATH_IN_STRING = re.compile(r"(?:\w+\.)*(\w+)\.fairscale(?:\.\w+)*")  # as `mock.patch` takes it


def modules_asked_for_fairscale(path: Path, names: Names) -> Iterator[str]:
    """The last part of each module's name from which this file takes the name `fairscale`."""
    has_star = "*" in names.module.binders
    for node in names.nodes:
        if isinstance(node, ast.ImportFrom) and any(alias.name == "fairscale" for alias in node.names):
            yield node.module.rpartition(".")[2] if node.module else _absolute(path).parents[: node.level][-1].name
        elif isinstance(node, ast.Attribute) and node.attr == "fairscale":
            yield _last_name(node.value, names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            if match := _PATH_IN_STRING.fullmatch(node.value):
                yield match[1]
        elif has_star and isinstance(node, ast.Name) and node.id == "fairscale" and not names.is_bound(node):
            yield _ANY_MODULE  # a star passes on what other stars brought


def _last_name(module: ast.expr, names: Names) -> str:
    dotted = names.defined_name(module) if isinstance(module, ast.Name) else getattr(module, "attr", "")
    return dotted.rpartition(".")[2]


def is_exporter(path: Path, asked: set[str]) -> bool:
    """Whether a file is one of the modules that are asked for fairscale."""
    path = _absolute(path)
    return not asked.isdisjoint((path.parent.name if path.stem == "__init__" else path.stem, _ANY_MODULE))


def must_keep_name(path: Path, asked: set[str]) -> bool:
    """Whether `import fairscale` has to become `import compat as fairscale` for the sake of other files."""
    # A package's variables and its submodules share one namespace.
    return is_exporter(path, asked) or (path.stem == "__init__" and users_compat(_absolute(path).parent) is not None)


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # `Path.absolute` keeps ".."
