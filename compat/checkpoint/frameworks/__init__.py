"""Each framework's knowledge, in a module of its own. To add one, add a module that defines `FRAMEWORKS`."""

import functools
import importlib
import pkgutil

from compat.checkpoint.frameworks.framework import Framework, Tree
from compat.checkpoint.stores import Location

__all__ = ["Framework", "main_file", "recognise"]


@functools.cache
def _frameworks() -> list[Framework]:
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return [entry for module in modules for entry in getattr(module, "FRAMEWORKS", ())]


def recognise(tree: Tree) -> Framework | None:
    return next((framework for framework in _frameworks() if framework.recognise(tree)), None)


def main_file(path: Location) -> Location | None:
    return next(filter(None, (framework.main_file(path) for framework in _frameworks())), None)
