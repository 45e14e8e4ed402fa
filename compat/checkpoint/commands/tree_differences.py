"""Where what a file holds differs from what was planned for it: in a bit, a type, a key or an object's recipe."""

from collections.abc import Iterator
from typing import Any

from compat.checkpoint.combining.ranked import show
from compat.checkpoint.commands.differences import differences
from compat.checkpoint.containers.array_bytes import ArrayBytes
from compat.checkpoint.containers.objects import Foreign, StateDict, children
from compat.checkpoint.contents.checkpoint import step_of
from compat.checkpoint.plumbing.progress import Advance
from compat.checkpoint.tensors.compare import AnyNan, same_value
from compat.checkpoint.tensors.lazy import LazyTensor


class TreeComparison:
    """Compares trees that may share members, or contain themselves. `advance` counts the bytes of tensors."""

    def __init__(self, advance: Advance, tolerance: AnyNan | None) -> None:
        self._advance, self._tolerance = advance, tolerance
        self._compared: dict[tuple[int, int], tuple[Any, Any]] = {}  # with the objects, so that no id is used twice

    def differences(self, expected: Any, actual: Any, path: str) -> Iterator[str]:
        expected, actual = _with_bytes_read(expected), _with_bytes_read(actual)
        if isinstance(expected, LazyTensor) and isinstance(actual, LazyTensor):
            yield from differences(expected, actual, path, self._advance, self._tolerance)
        elif _kind(expected) is not _kind(actual):
            yield f"{path} is {show(actual)}, not {show(expected)}"
        elif isinstance(expected, set | frozenset):
            if sorted(map(repr, expected)) != sorted(map(repr, actual)):
                yield f"{path} has other members"
        elif not isinstance(expected, dict | list | tuple | Foreign):
            if not same_value(expected, actual):
                yield f"{path} is {show(actual)}, not {show(expected)}"
        elif (id(expected), id(actual)) not in self._compared:
            self._compared[id(expected), id(actual)] = expected, actual
            has_attributes = bool(getattr(expected, "attributes", None))  # not every source records module versions
            yield from self._of_members(_members(expected, has_attributes), _members(actual, has_attributes), path)

    def _of_members(self, expected: dict, actual: dict, path: str) -> Iterator[str]:
        for key, value in expected.items():
            if key not in actual:
                yield f"{_joined(path, key)} is missing"
            elif not (key == "step" and "state" in path and _is_same_count(value, actual[key])):
                yield from self.differences(value, actual[key], _joined(path, key))
        yield from (f"{_joined(path, key)} is not expected" for key in actual if key not in expected)


def _joined(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def _kind(value: Any) -> type:
    return dict if isinstance(value, dict) else type(value)


def _with_bytes_read(value: Any) -> Any:
    if not isinstance(value, ArrayBytes):
        return value
    data = value.read(0, value.nbytes)
    return bytearray(data) if value.is_mutable else data


def _members(value: Any, with_attributes: bool) -> dict[Any, Any]:
    """The members of a container or an object, by name where they have a plain one, and otherwise by position."""
    if not isinstance(value, dict) or not all(isinstance(key, str | int) for key in value):
        return dict(enumerate(children(value)))
    attributes = value.attributes if with_attributes and isinstance(value, StateDict) else None
    return {**value, **(attributes or {})}


def _is_same_count(expected: Any, actual: Any) -> bool:
    """An optimizer's step is an int or a tensor, by the release that wrote the output."""
    return isinstance(expected, int) and isinstance(actual, LazyTensor) and step_of({"step": actual}) == expected
