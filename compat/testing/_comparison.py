"""Where two snapshots differ."""

import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

from compat.checkpoint.commands.differences import differences
from compat.checkpoint.tensors.compare import Tolerance
from compat.checkpoint.tensors.lazy import InMemory
from compat.internal.containers import apply_to_tensors
from compat.testing._snapshots import Snapshot, is_optimizer_state


class Kind(enum.IntEnum):
    """What differs, in the order of cause and effect, since a long list is cut short."""

    RESULT = enum.auto()
    SETTINGS = enum.auto()
    WEIGHT = enum.auto()
    LOOSE_WEIGHT = enum.auto()  # a parameter that is in no model
    BUFFER = enum.auto()
    OPTIMIZER_STATE = enum.auto()
    OTHER_STATE = enum.auto()


_IN_AN_OPTIMIZER = {"param_groups": Kind.SETTINGS, "params": Kind.LOOSE_WEIGHT, "state": Kind.OPTIMIZER_STATE}


class Difference(NamedTuple):
    kind: Kind
    part: str
    name: str | None  # of the weight or buffer
    text: str


def snapshot_differences(expected: Snapshot, actual: Snapshot, tolerance: Tolerance | None) -> list[Difference]:
    results = tree_differences(expected["result"], actual["result"], "result", tolerance)
    found = [Difference(Kind.RESULT, "", None, text) for text in results]
    for kind, key in ((Kind.WEIGHT, "weights"), (Kind.BUFFER, "buffers")):
        for model in expected[key] | actual[key]:
            theirs, ours = expected[key].get(model, {}), actual[key].get(model, {})
            for name in theirs | ours:
                found += (Difference(kind, model, name, text) for text in _under(name, theirs, ours, model, tolerance))
    for part in expected["state"] | actual["state"]:
        found += _state_differences(part, expected["state"], actual["state"], tolerance)
    return sorted(found, key=lambda difference: difference.kind)


def _state_differences(
    part: str, expected: dict[str, Any], actual: dict[str, Any], tolerance: Tolerance | None
) -> Iterator[Difference]:
    if is_optimizer_state(expected.get(part)) and is_optimizer_state(actual.get(part)):
        for key, kind in _IN_AN_OPTIMIZER.items():
            for text in _under(key, expected[part], actual[part], part, tolerance):
                yield Difference(kind, part, None, text)
    else:
        for text in _under(part, expected, actual, "", tolerance):
            yield Difference(Kind.OTHER_STATE, part, None, text.removeprefix("."))


def _under(
    key: str, expected: dict[str, Any], actual: dict[str, Any], path: str, tolerance: Tolerance | None
) -> Iterator[str]:
    """The differences under one key, which either side may lack."""
    theirs, ours = ({key: tree[key]} if key in tree else {} for tree in (expected, actual))
    return tree_differences(theirs, ours, path, tolerance)


def tree_differences(expected: Any, actual: Any, path: str, tolerance: Tolerance | None) -> Iterator[str]:
    """The differences between two trees of plain data and torch's tensors, in words."""
    theirs, ours = (apply_to_tensors(InMemory.of_tensor, tree) for tree in (expected, actual))
    return differences(theirs, ours, path, tolerance=tolerance)
