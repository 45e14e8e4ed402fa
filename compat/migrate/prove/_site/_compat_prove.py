"""Seed a process of a run, and bring in the watcher once the program imports torch. Until then it costs nothing."""

import functools
import importlib
import importlib.util
import json
import os
import random
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

_FOLDER = os.environ.get("COMPAT_PROVE_FOLDER", "")
_PACKAGE = Path(__file__).parents[3]
_SHIMS = ("compat.nn", "compat.optim", "compat.internal", "compat.utils", "compat.fair_dev")


@functools.cache
def start() -> None:
    """Prepare this process, once, if it belongs to a run of `prove`."""
    if not os.path.isdir(_FOLDER):
        return
    Path(_FOLDER, "started").touch()
    importlib.import_module("_compat_endings").Ending(Path(_FOLDER)).install()
    actions: dict[str, Callable[[Any], object]] = {
        "torch": lambda module: _watcher(),
        "fairscale": lambda module: _watcher().notice_fairscale(module),
    }
    actions.update(dict.fromkeys(_SHIMS, _notice_shims))
    if json.loads(Path(_FOLDER, "plan.json").read_text())["is_seeded"]:
        random.seed(0)
        os.register_at_fork(after_in_child=lambda: random.seed(0))  # Python would draw a new seed there
        actions["numpy.random"] = lambda module: module.seed(0)
    sys.meta_path.insert(0, _AfterImport(actions))


def _notice_shims(_: ModuleType) -> None:
    importlib.import_module("torch")  # the shims' packages leave that to their modules
    _watcher().notice_shims()


@functools.cache
def _watcher() -> Any:
    """Start the watcher, from a copy of compat that the program never sees.

    The program may have a module of that name, or be in the middle of importing compat itself.
    """
    programs_modules = _remove_compat()
    try:
        spec = importlib.util.spec_from_file_location("compat", _PACKAGE / "__init__.py")
        assert spec is not None and spec.loader is not None
        sys.modules["compat"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["compat"])
        return importlib.import_module("compat.migrate.prove._watcher").Watcher(Path(_FOLDER))
    except Exception as error:
        traceback.print_exc()
        draft = Path(_FOLDER, f"{os.getpid()}.draft")
        draft.write_text(json.dumps(f"{sys.executable} cannot load compat: {error}. Install compat for that Python"))
        draft.replace(Path(_FOLDER, "error.note"))
        os._exit(1)  # the program might take an ImportError for torch's, and go on
    finally:
        _remove_compat()
        sys.modules.update(programs_modules)


def _remove_compat() -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] == "compat"]
    return {name: sys.modules.pop(name) for name in names}


class _AfterImport:
    """An import hook that calls an action with each of some modules, as soon as that has been imported."""

    def __init__(self, actions: dict[str, Callable[[Any], object]]) -> None:
        self._actions = actions
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._actions or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = functools.partial(self._execute, spec.loader.exec_module, name)
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], name: str, module: ModuleType) -> None:
        execute(module)
        if module.__name__ == name:  # a zip file has one loader for all its modules
            self._actions[name](module)
