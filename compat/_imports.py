"""Make compat's modules answer to fairscale's names, as `compat._tables.names` lists them.

Each module that mirrors one of fairscale's calls `mirror_fairscale(__name__)`. No import hook is installed: a package
gets one more entry in its own `__path__`, which is searched only for submodules that have no file.
"""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from compat._bytecode import is_spelled_out
from compat._tables import names

_ROOT = __name__.partition(".")[0]
_TABLES_ENTRY = os.path.join(os.path.abspath(__file__), "tables")  # below a file, so never a real folder


def mirror_fairscale(module_name: str) -> None:
    """Give a module its lazy exports and submodules, its old paths, and errors that name native replacements."""
    module = sys.modules[module_name]
    if "__path__" in vars(module):
        module.__path__ = _SearchPath([*module.__path__, _TABLES_ENTRY])
        vars(module).setdefault("__all__", [])  # as in fairscale, or `import *` would bring submodules such as `random`
    module.__class__ = _Mirror


def _relative(module_name: str) -> str:
    return module_name.partition(".")[2]


def _exports(module: ModuleType) -> tuple[str, ...]:
    return names.EXPORTS.get(_relative(module.__name__), ())


class _Mirror(ModuleType):
    """A module that loads its exports on first use, and explains the names of fairscale's that it lacks."""

    def __getattr__(self, name: str) -> Any:
        full_name = f"{self.__name__}.{name}"
        if name in _exports(self):
            home = names.home(name, _relative(self.__name__))
            value = vars(self)[name] = getattr(importlib.import_module(f"{_ROOT}.{home}"), name)
            return value
        if not name.startswith("__"):
            if _is_submodule(self, name):
                return importlib.import_module(full_name)
            if message := names.explain_absence(_relative(full_name)):
                # No exception can be both. `hasattr` and `getattr` need the second.
                if is_spelled_out(sys._getframe(1)):
                    raise ImportError(message, name=full_name)
                raise AttributeError(message)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        # Importing the subpackage `nn.wrap` must not hide the function `nn.wrap`.
        if not (isinstance(value, ModuleType) and name in _exports(self)):
            super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """A closure that goes to a spawned rank may refer to a module, and cloudpickle knows only plain ones."""
        return importlib.import_module, (self.__name__,)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *_exports(self)})


def _is_submodule(package: ModuleType, name: str) -> bool:
    if "__path__" not in vars(package) or not name.isidentifier():
        return False
    try:
        return importlib.util.find_spec(f"{package.__name__}.{name}") is not None
    except ModuleNotFoundError:
        return False


class _SearchPath(list[str]):
    """A package's `__path__`, whose last entry leads to `_TableFinder`."""

    def __iter__(self) -> Iterator[str]:
        # Anybody may clear this cache, so the finder is entered before each search.
        sys.path_importer_cache[_TABLES_ENTRY] = _TableFinder()
        return super().__iter__()


class _TableFinder:
    """Answers for the submodules that have no file: old paths, and those without a shim."""

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
        path = _relative(fullname)
        if path in names.OLD_PATHS:
            return ModuleSpec(fullname, _OldPathLoader())  # type: ignore[arg-type]
        if message := names.explain_absence(path):
            raise ModuleNotFoundError(message, name=fullname)
        return None


class _OldPathLoader:
    """Loads today's module in place of the old one, so that both paths give the same object."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        today = names.OLD_PATHS[_relative(module.__name__)]
        sys.modules[module.__name__] = importlib.import_module(f"{_ROOT}.{today}")
