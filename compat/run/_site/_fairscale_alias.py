"""The import hook. It leaves compat unloaded until fairscale is asked for, since every child interpreter runs it."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_SITE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_SITE))


def register() -> None:
    """Go ahead of all other finders, and so of any real fairscale, wherever it is on the path."""
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
    sys.meta_path.insert(0, _FINDER)


def load_compat() -> None:
    """Load the compat that this file belongs to. The path may lack it, or lead to a user's module of that name."""
    if "compat" not in sys.modules:
        spec = importlib.util.spec_from_file_location("compat", os.path.join(_PACKAGE, "__init__.py"))
        assert spec is not None and spec.loader is not None
        sys.modules["compat"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["compat"])
    if "compat._imports" not in sys.modules:
        raise ImportError(
            f"{sys.modules['compat']} hides the compat package, which stands in for fairscale. Rename it."
        )


def _in_compat(name: str) -> str:
    return "compat" + name.removeprefix("fairscale")


class _Finder:
    """Finds and loads `fairscale` and its submodules as compat's."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        root, *rest = name.split(".")
        if root != "fairscale":
            return None
        if not rest:
            return PathFinder.find_spec(name, [_SITE])
        # compat's own subpackages, such as `checkpoint`, were never part of fairscale.
        if not importlib.import_module("compat._tables.names").has_shim(rest[0]):
            return None
        try:
            real = importlib.util.find_spec(_in_compat(name))
        except ModuleNotFoundError:
            return None  # the next finder gives the same explanation, under the name that was asked for
        if real is None:
            return None
        spec = ModuleSpec(name, self, origin=real.origin)  # type: ignore[arg-type]
        spec.submodule_search_locations = real.submodule_search_locations
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # One module under both names, so that classes, state and patches are shared.
        sys.modules[module.__name__] = importlib.import_module(_in_compat(module.__name__))


_FINDER = _Finder()
