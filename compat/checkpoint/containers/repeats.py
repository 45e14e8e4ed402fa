"""The ranks of a run mostly write the same pickle. It is read once, and only its tensors are made for each file."""

from collections.abc import Callable
from typing import Any

from compat.checkpoint.containers.objects import StateDict, tensors_in
from compat.checkpoint.tensors.lazy import Stored
from compat.checkpoint.tensors.storage import Storage

_MOST_PICKLES = 16  # device tags and padding make a few variants
_LARGEST_PICKLE = 2**20

Storages = dict[str, Storage]  # by their keys in the pickle
Copier = Callable[[dict[Storage, Storage]], Any]


class Repeats:
    """The trees of the pickles that have been read, by their bytes."""

    def __init__(self, most: int = _MOST_PICKLES, largest: int = _LARGEST_PICKLE) -> None:
        self._most, self._largest = most, largest
        self._seen: dict[bytes, tuple[Any, Storages]] = {}
        self._copiers: dict[bytes, Copier | None] = {}

    def remember(self, data: bytes, tree: Any, storages: Storages) -> None:
        if len(self._seen) < self._most and len(data) <= self._largest:
            self._seen.setdefault(data, (tree, storages))

    def recall(self, data: bytes, find: Callable[[str, int], Storage]) -> Any:
        """The tree of an equal pickle, over the storages that `find` gives. None if there was none."""
        if data not in self._seen:
            return None
        tree, storages = self._seen[data]
        if data not in self._copiers:
            try:
                self._copiers[data] = _copier(tree)
            except (RecursionError, TypeError):  # a cycle, or tensors inside an object
                self._copiers[data] = None
        copier = self._copiers[data]
        return copier and copier({storage: find(key, storage.nbytes) for key, storage in storages.items()})


def _copier(value: Any) -> Copier | None:
    """A function that makes the value over other storages. None if it has no tensors, and files can share it."""
    if isinstance(value, Stored):
        return lambda new: value.over(new[value.storage])
    if type(value) not in (dict, StateDict, list, tuple):
        if next(tensors_in(value), None) is not None:
            raise TypeError("cannot be copied")
        return None
    members = value if isinstance(value, dict) else dict(enumerate(value))
    copiers = {key: copier for key, member in members.items() if (copier := _copier(member))}

    def copy(new: dict[Storage, Storage]) -> Any:
        changed = {**members, **{key: copier(new) for key, copier in copiers.items()}}
        result = type(value)(changed if isinstance(value, dict) else changed.values())
        if isinstance(value, StateDict):
            result.attributes = value.attributes
        return result

    return copy if copiers else None
