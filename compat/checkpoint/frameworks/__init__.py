"""Each framework's knowledge, in a module of its own. To add one, add a module that defines `FRAMEWORKS`."""

import functools
import importlib
import pkgutil
from pathlib import Path
from typing import Any

from compat.checkpoint.frameworks.framework import Framework, Tree

__all__ = ["Framework", "main_file", "recognise"]


@functools.cache
def _collect(table: str) -> list[Any]:
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return [entry for module in modules for entry in getattr(module, table, ())]


def recognise(tree: Tree) -> Framework | None:
    return next((framework for framework in _collect("FRAMEWORKS") if framework.recognise(tree)), None)


def main_file(path: Path) -> Path | None:
    return next(filter(None, (framework.main_file(path) for framework in _collect("FRAMEWORKS"))), None)
