"""What a pickle's objects become: inert records that can be inspected, and written back as they came."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from compat.checkpoint.tensors.lazy import LazyTensor


@dataclass(frozen=True)
class Global:
    """A class or function that a file names. It is never imported."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, repr=False, slots=True)
class Foreign:
    """The recipe of an object, which is never followed."""

    maker: "Global | Foreign"
    args: tuple = ()
    by_new: bool = False  # `maker.__new__(maker, *args, **kwargs)`, rather than a call
    kwargs: dict | None = None
    state: Any = None
    elements: list = field(default_factory=list)  # of a list's subclass
    items: dict = field(default_factory=dict)  # of a dict's subclass

    @property
    def kind(self) -> str:
        """The dotted name of the class, also behind the helpers that pickle and torch construct with."""
        maker = self.maker
        if isinstance(maker, Foreign):
            return "object"
        named = next((arg for arg in reversed(self.args[:2]) if isinstance(arg, Global)), maker)
        if maker.name in ("_reconstructor", "__newobj__") and self.args and isinstance(self.args[0], Global):
            return str(self.args[0])
        return str(named if maker.name.startswith("_rebuild_from_type") else maker)

    @property
    def attributes(self) -> dict:
        states = self.state if isinstance(self.state, tuple) and len(self.state) == 2 else (self.state,)
        return {key: value for state in states if isinstance(state, dict) for key, value in state.items()}

    def __repr__(self) -> str:
        return f"<{self.kind}>"


class Size(tuple):
    """A `torch.Size`."""

    __slots__ = ()


class TextKeyed(dict):
    """A dict that dcp flattened, and so has text for keys of any type."""


class StateDict(OrderedDict):
    """An `OrderedDict`. Its attributes, such as `_metadata`, are kept apart so that none can hide a method."""

    attributes: dict[str, Any] | None = None


_DICT_CLASSES = ("collections.defaultdict", "collections.OrderedDict")


def as_dict(value: object) -> dict | None:
    """A dict, the items of a dict's subclass, or the attributes of a namespace."""
    if isinstance(value, dict):
        return value
    if not isinstance(value, Foreign):
        return None
    if value.items or value.kind in _DICT_CLASSES:
        return value.items
    if value.kind.endswith("Namespace"):
        return value.attributes
    if value.kind != str(value.maker) and len(value.args) == 3 and isinstance(value.args[2], dict):
        return value.args[2]  # a dict's subclass under protocols 0 and 1
    return None


def children(value: object) -> list:
    if isinstance(value, dict):
        return [*value, *value.values(), getattr(value, "attributes", None)]
    if isinstance(value, Foreign):
        return [value.maker, value.args, value.kwargs, value.state, value.elements, value.items]
    return list(value) if isinstance(value, list | tuple | set | frozenset) else []


def descendants(root: object) -> Iterator[Any]:
    """Every container, foreign object and tensor in a tree, once."""
    seen, pending = set(), [root]
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list | tuple | set | frozenset | Foreign | LazyTensor) and id(value) not in seen:
            seen.add(id(value))
            yield value
            pending += reversed(children(value))


def tensors_in(root: object) -> Iterator[LazyTensor]:
    return (value for value in descendants(root) if isinstance(value, LazyTensor))
