"""Give modules their extra state with the types that it had.

A file that torch wrote records the types, and those of Python, NumPy and torch are built again. In our own formats the
state is plain data, and the module's present state shows the types. Nothing that a file names is imported.
"""

import argparse
import collections
import enum
import pathlib
from typing import Any

import numpy as np
import torch

from compat.checkpoint.containers.objects import Foreign, Global, Size, StateDict, TextKeyed
from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.live.load.fit import MISSHAPEN, Fit
from compat.checkpoint.live.view import values
from compat.checkpoint.live.view.model import LiveModel
from compat.checkpoint.sources.saved.plain_data import numpy_value
from compat.checkpoint.tensors.dtypes import DTYPES
from compat.checkpoint.tensors.lazy import LazyTensor

_FACTORIES = {f"builtins.{kind.__name__}": kind for kind in (int, float, str, bool, list, dict, set, tuple)}
_FROM_ARGUMENTS = {
    "torch.device": torch.device,
    **{f"pathlib.{name}": pathlib.Path for name in ("PosixPath", "WindowsPath", "Path")},
    "pathlib.PurePosixPath": pathlib.PurePosixPath,
}


class _NotRestorable(Exception):
    """The text names the value, and what it is."""


class ModuleState:
    """The modules' extra state in a checkpoint. The constructor notes in `fit` what cannot get its types back."""

    def __init__(self, checkpoint: Checkpoint, model: LiveModel, fit: Fit) -> None:
        self._checkpoint, self._model = checkpoint, model
        self._plain: set[str] = set()  # what comes as plain data, because it cannot be restored
        origin = checkpoint.origin
        for name in checkpoint.module_state:
            try:
                self._restored(name)
            except _NotRestorable as error:
                fit.add(MISSHAPEN, str(error))
                self._plain.add(name)
        self._plain |= checkpoint.module_state.keys() - origin.module_state.keys()

    def restored(self) -> dict[str, Any]:
        """The state of each module, by its key. Each call gives new objects."""
        plain = self._checkpoint.module_state
        return {name: values.loaded(plain[name]) if name in self._plain else self._restored(name) for name in plain}

    def _restored(self, name: str) -> Any:
        origin, module = self._checkpoint.origin, self._model.stateful.get(name)
        saved = origin.module_state.get(name)
        try:
            return _restore(saved, None if module is None else module.get_extra_state(), name, origin.keeps_types)
        except (LookupError, RecursionError, TypeError, ValueError):
            raise _NotRestorable(f"{name} (it does not fit the types of the module's present state)") from None


def _restore(saved: Any, live: Any, where: str, keeps_types: bool) -> Any:
    """A saved value with its old types. `live` is what the module has in its place now, and `where` names it."""
    if isinstance(saved, Foreign):
        return _object(saved, live, where)
    if isinstance(saved, Global) and not (saved.module == "torch" and saved.name in DTYPES):
        raise _NotRestorable(f"{where} (the class or function {saved}, which is never imported)")
    if isinstance(saved, dict):
        value: Any = _items(saved, live, where, keeps_types)
        kinds = {StateDict: collections.OrderedDict, collections.Counter: collections.Counter}
        value = kinds.get(type(saved), dict)(value)
    elif isinstance(saved, list | tuple | set | frozenset) and not isinstance(saved, Size):
        value = type(saved)(_members(saved, live, where, keeps_types))
    else:
        value = values.loaded(saved)
    return value if keeps_types else _as_type_of(live, value)


def _items(saved: dict, live: Any, where: str, keeps_types: bool) -> dict:
    present = vars(live) if isinstance(live, argparse.Namespace) else live if isinstance(live, dict) else {}
    example = next(iter(present), None)
    items = {}
    for key, item in saved.items():
        if isinstance(saved, TextKeyed):
            key = _key_from_text(key, present)
        if key not in present:
            key = _restore(key, example if isinstance(example, enum.Enum) else None, where, keeps_types)
        items[key] = _restore(item, present.get(key), f"{where}.{key}", keeps_types)
    return items


def _key_from_text(text: str, present: dict) -> Any:
    """The key behind one that a format could only store as text, going by the module's present keys."""
    counts = bool(present) and all(type(key) is int for key in present)
    return int(text) if counts and text.isdecimal() else next((key for key in present if str(key) == text), text)


def _members(saved: Any, live: Any, where: str, keeps_types: bool) -> list:
    has_same_places = isinstance(live, list | tuple) and len(live) == len(saved)
    pairs = zip(saved, live if has_same_places else [None] * len(saved), strict=True)
    return [_restore(item, present, f"{where}.{index}", keeps_types) for index, (item, present) in enumerate(pairs)]


def _as_type_of(live: Any, value: Any) -> Any:
    """Undo what became of a value like `live` when it was written as plain data."""
    if value is None:
        return None
    if isinstance(live, np.ndarray) and isinstance(value, torch.Tensor):
        return value.numpy()
    if isinstance(live, enum.Enum) or (isinstance(live, pathlib.PurePath | torch.device) and isinstance(value, str)):
        return type(live)(value)
    if isinstance(live, np.generic) and type(live.item()) is type(value):
        return type(live)(value)
    if isinstance(value, dict):
        return _as_mapping_like(live, value)
    if isinstance(live, collections.deque) and isinstance(value, list):
        return collections.deque(value, live.maxlen and max(live.maxlen, len(value)))
    if hasattr(live, "_fields") and isinstance(value, tuple):
        return type(live)(*value)
    return frozenset(value) if isinstance(live, frozenset) and isinstance(value, set) else value


def _as_mapping_like(live: Any, value: dict) -> Any:
    if isinstance(live, collections.defaultdict):
        return collections.defaultdict(live.default_factory, value)
    if isinstance(live, argparse.Namespace):
        return argparse.Namespace(**value)
    return type(live)(value) if type(live) in (collections.OrderedDict, collections.Counter) else value


def _object(saved: Foreign, live: Any, where: str) -> Any:
    """Build an object of a class that we know, or of the named tuple or enum that the module has there."""
    kind, is_of_live_class = saved.kind, saved.kind.rpartition(".")[2] == type(live).__name__
    if kind.startswith("numpy") and (array := numpy_value(saved)) is not None:
        return array.read().numpy() if isinstance(array, LazyTensor) else np.dtype(saved.args[0].args[0]).type(array)
    if kind == "argparse.Namespace":
        return argparse.Namespace(**_items(saved.attributes, live, where, keeps_types=True))
    if kind == "collections.deque":
        members = _members(saved.elements or (saved.args or [()])[0], None, where, keeps_types=True)
        return collections.deque(members, *saved.args[1:])
    if kind == "collections.defaultdict" and (factory := _factory(saved, live)) is not False:
        return collections.defaultdict(factory, _items(saved.items, live, where, keeps_types=True))
    if is_of_live_class and (isinstance(live, enum.Enum) or hasattr(live, "_fields")):
        return type(live)(*_members(saved.args, live, where, keeps_types=True))
    if (build := _FROM_ARGUMENTS.get(kind.replace("._local", ""))) is not None:
        return build(*saved.args)
    raise _NotRestorable(f"{where} (an object made by {kind}, which is never imported)")


def _factory(saved: Foreign, live: Any) -> Any:
    """The `default_factory` of a saved defaultdict. False if it cannot be had."""
    if not saved.args or saved.args[0] is None:
        return None
    return _FACTORIES.get(str(saved.args[0])) or getattr(live, "default_factory", False)
