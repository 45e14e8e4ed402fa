"""The values that another rank's file has differently. The output keeps the first rank's, and the report names them."""

from collections.abc import Iterator
from typing import Any

from compat.checkpoint.containers.objects import Foreign, as_dict, children
from compat.checkpoint.sources.saved.envelope import Envelope
from compat.checkpoint.sources.saved.plain_data import KeyPath, prefixes
from compat.checkpoint.tensors.compare import known_to_differ, recorded_checksum, same_value
from compat.checkpoint.tensors.lazy import LazyTensor
from compat.checkpoint.tensors.pieces import is_cut

_DEEPEST_NAMED = 3
_ABSENT = object()


def differing_paths(first: Envelope, other: Envelope) -> list[KeyPath]:
    """The paths that lead to different values. Optimizers' state and shard metadata are compared elsewhere."""
    return list(_Comparison(first, other).paths(first.tree, other.tree, ()))


class _Comparison:
    """Walks the trees of two ranks' files side by side."""

    def __init__(self, first: Envelope, other: Envelope) -> None:
        self._first, self._other = first, other
        self._seen: set[tuple[int, int]] = set()
        self._to_structures = {
            at for structure in (*other.weights, *other.optimizers, *other.layouts) for at in prefixes(structure)
        }

    def paths(self, ours: Any, theirs: Any, path: KeyPath) -> Iterator[KeyPath]:
        if ours is theirs or theirs is _ABSENT:
            return
        if path in self._other.optimizers:
            known = self._first.optimizers.get(path)
            surplus = self._other.optimizers[path].plain_surplus
            yield from self._of_items(known.plain_surplus if known else surplus, surplus, path)
        elif (items := as_dict(theirs)) is not None and (len(path) < _DEEPEST_NAMED or path in self._to_structures):
            yield from self._of_items(as_dict(ours) or {}, items, path)
        elif isinstance(theirs, list | tuple) and isinstance(ours, list | tuple) and path in self._to_structures:
            yield from self._of_items(dict(enumerate(ours)), dict(enumerate(theirs)), path)
        elif not self._are_equal(ours, theirs):
            yield path

    def _of_items(self, ours: dict, theirs: dict, path: KeyPath) -> Iterator[KeyPath]:
        weights = self._other.weights.get(path)
        if weights is not None and weights.is_certain:  # a model is joined, or else reported as a shard
            theirs = {key: value for key, value in theirs.items() if key not in weights.tensors}
        for key, value in theirs.items():
            if path not in self._other.layouts or key not in ("param_metadata", "buffer_names"):
                yield from self.paths(ours.get(key, _ABSENT), value, (*path, key))

    def _are_equal(self, ours: Any, theirs: Any) -> bool:
        if is_cut(ours) or is_cut(theirs):
            return False
        if isinstance(ours, LazyTensor) and isinstance(theirs, LazyTensor):
            has_checksums = None not in (recorded_checksum(ours), recorded_checksum(theirs))
            return not known_to_differ(ours, theirs) and (has_checksums or same_value(ours, theirs))
        if not isinstance(ours, dict | list | tuple | Foreign) or type(ours) is not type(theirs):
            return same_value(ours, theirs)
        if ours is theirs or (id(ours), id(theirs)) in self._seen:
            return True  # a cycle leads back to what is being compared
        self._seen.add((id(ours), id(theirs)))
        members = children(ours), children(theirs)
        return len(members[0]) == len(members[1]) and all(map(self._are_equal, *members))
