"""Turn what a file holds into data that `torch.load` accepts with its defaults."""

import math
import posixpath
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from compat.checkpoint.containers.array_bytes import ArrayBytes, PickledArray
from compat.checkpoint.containers.dcp_ranks import Disputed
from compat.checkpoint.containers.objects import Foreign, Global, Size, StateDict, as_dict, tensors_in
from compat.checkpoint.containers.rebuild import counts
from compat.checkpoint.contents.checkpoint import Findings
from compat.checkpoint.tensors.dtypes import DTYPES
from compat.checkpoint.tensors.lazy import InMemory, LazyTensor

KeyPath = tuple[Any, ...]

_LOST = object()
_LARGEST_INT_BITS = 2000  # torch's restricted loader reads no more
_NUMPY_CODES = {"b1", "c8", "c16", "f2", "f4", "f8"} | {f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)}


def dotted(path: KeyPath) -> str:
    """A path as the user spells it: `nets.0.weights`, or a dot for the top of the file."""
    return ".".join(map(str, path)) or "."


def prefixes(path: KeyPath) -> list[KeyPath]:
    """The paths from the root down to this one."""
    return [path[:length] for length in range(len(path) + 1)]


class PlainData:
    """Converts values to plain data, and reports in `findings` what is lost.

    `exclude` gives the reason to leave a value out: "" to do so without a word, None to keep it. With
    `takes_first_ranks`, a tensor that the ranks of a dcp folder have differently becomes the first rank's.
    """

    def __init__(
        self,
        findings: Findings,
        exclude: Callable[[KeyPath, Any], str | None] = lambda *_: None,
        *,
        takes_first_ranks: bool = False,
    ) -> None:
        self._findings, self._exclude, self._takes_first_ranks = findings, exclude, takes_first_ranks
        self._open: set[int] = set()
        self._objects: dict[int, Any] = {}

    def convert(self, value: Any, path: KeyPath) -> Any:
        converted = self._convert(value, path)
        return None if converted is _LOST else converted

    def _lose(self, path: KeyPath, why: str) -> object:
        if why:
            self._findings.drop(dotted(path), why)
        return _LOST

    def _convert(self, value: Any, path: KeyPath) -> Any:
        if (why := self._exclude(path, value)) is not None:
            return self._lose(path, why)
        if isinstance(value, int) and value.bit_length() > _LARGEST_INT_BITS:
            return self._lose(path, "an integer too large for torch.load")
        if isinstance(value, ArrayBytes):
            return self._lose(path, "the data of a NumPy array, without the array")
        if isinstance(value, Disputed) and self._takes_first_ranks:
            return value.first
        if value is None or isinstance(value, str | int | float | complex | bytes | bytearray | LazyTensor):
            return value
        if isinstance(value, Global):
            return value if value.module == "torch" and value.name in DTYPES else str(value)
        if id(value) in self._open:
            return self._lose(path, "a reference to an object that contains it")
        if id(value) in self._objects:
            return self._objects[id(value)]
        self._open.add(id(value))
        if isinstance(value, Foreign):
            converted = self._objects[id(value)] = self._object(value, path)
        else:
            converted = self._container(value, path)
        self._open.remove(id(value))
        return converted

    def _container(self, value: Any, path: KeyPath) -> Any:
        if isinstance(value, dict):
            return self._dict(value, path)
        if isinstance(value, set | frozenset):
            return {self._key(member) for member in value}
        items = [self._convert(item, (*path, position)) for position, item in enumerate(value)]
        if items and all(item is _LOST for item in items):
            return _LOST
        items = [None if item is _LOST else item for item in items]
        if isinstance(value, Size) and all(type(item) is int for item in items):
            return Size(items)
        return items if isinstance(value, list) else tuple(items)

    def _dict(self, value: dict, path: KeyPath) -> Any:
        pairs = ((self._key(key), self._convert(item, (*path, key))) for key, item in value.items())
        kept = {key: item for key, item in pairs if item is not _LOST}
        if value and not kept:
            return _LOST if path else {}
        return type(value)(kept) if isinstance(value, Counter | StateDict) else kept

    def _key(self, key: Any) -> Any:
        if isinstance(key, tuple):
            return tuple(map(self._key, key))
        converted = self._convert(key, ("key",)) if isinstance(key, Foreign | Global | frozenset) else key
        if isinstance(converted, str | int | float | complex | bytes | Global | None):
            return converted
        return f"{key!r}{key.args!r}"[:200] if isinstance(key, Foreign) else repr(key)[:200]

    def _object(self, value: Foreign, path: KeyPath) -> Any:
        """The plain form of an object whose class is not imported."""
        kind, attributes = value.kind, value.attributes
        if kind == "torch.device" and all(isinstance(arg, str | int) for arg in value.args):
            return ":".join(map(str, value.args))
        if kind.startswith("pathlib") and all(isinstance(arg, str) for arg in value.args):
            return posixpath.join("", *value.args)
        if kind.startswith("numpy"):
            array = numpy_value(value)
            return self._lose(path, f"NumPy data that torch has no dtype for ({kind})") if array is None else array
        if kind.startswith("omegaconf.") and (key := next((k for k in ("_content", "_val") if k in attributes), None)):
            return self._convert(attributes[key], path)
        return self._members_of(value, path)

    def _members_of(self, value: Foreign, path: KeyPath) -> Any:
        """What an object of any other class holds."""
        kind, attributes = value.kind, value.attributes
        if (items := as_dict(value)) is not None:
            return self._container(items, path)
        if value.elements or kind == "collections.deque":
            return self._container(value.elements, path)
        if value.by_new and value.args and value.state is None:  # a named tuple
            return self._container(value.args, path)
        if attributes and not value.args and next(tensors_in(value), None) is None:
            self._findings.drop(dotted(path), f"its class, {kind}; the attributes are kept as a dict")
            return self._container(attributes, path)
        return self._lose(path, f"an object made by {kind}, which is never imported")


def numpy_value(value: Foreign) -> Any:
    """A NumPy scalar as a number, or an array as a tensor. None for any other object."""
    maker = value.kind.rpartition(".")[2]
    try:
        if maker == "scalar":
            return np.frombuffer(value.args[1], _numpy_dtype(value.args[0])).item()
        if maker == "_frombuffer":
            data, dtype, shape, order = value.args
        else:
            _version, shape, dtype, is_fortran, data = value.state
            order = "F" if is_fortran else "C"
        if isinstance(data, ArrayBytes):
            return PickledArray(data, _numpy_dtype(dtype), counts(shape), order == "F")
        flat = np.frombuffer(data, _numpy_dtype(dtype), math.prod(shape))
        return InMemory.of_array(flat.reshape(shape, order=order))
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
        return None


def _numpy_dtype(recipe: Foreign) -> np.dtype:
    if recipe.args[0] not in _NUMPY_CODES:
        raise ValueError("not a number")
    return np.dtype((">" if recipe.state[1] == ">" else "<") + recipe.args[0])
