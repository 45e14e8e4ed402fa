"""Where the tensors and the state of two snapshots differ."""

import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from compat.checkpoint.commands.differences import differences
from compat.checkpoint.tensors.lazy import InMemory
from compat.testing._snapshots.format import Snapshot, is_optimizer_state
from compat.testing._verdict import Tolerance


class DifferenceKind(enum.IntEnum):
    """What differs, in the order of cause and effect, since a long list is cut short."""

    RESULT = enum.auto()
    SETTINGS = enum.auto()
    WEIGHT = enum.auto()
    LOOSE_WEIGHT = enum.auto()  # a parameter that is in no model
    BUFFER = enum.auto()
    OPTIMIZER_STATE = enum.auto()
    GRADIENT = enum.auto()
    OTHER_STATE = enum.auto()
    NO_GRADIENT = enum.auto()  # one side trains a parameter, and the other does not
    IDLE_DECAY = enum.auto()  # one side decays a parameter that is not used, and the other does not


class Difference(NamedTuple):
    """One thing in which two snapshots differ, with the words for it."""

    kind: DifferenceKind
    rank: int
    part: str  # the name of the model, optimizer or other part
    name: str | None  # of the parameter or buffer
    text: str


def state_differences(
    expected: Snapshot, actual: Snapshot, rank: int, tolerance: Tolerance | None
) -> Iterator[Difference]:
    """The differences in all but the optimizers' settings."""
    for text in tree_differences(expected["result"], actual["result"], "result", tolerance):
        yield Difference(DifferenceKind.RESULT, rank, "", None, text)
    for kind, key in ((DifferenceKind.WEIGHT, "weights"), (DifferenceKind.BUFFER, "buffers")):
        for model in expected[key] | actual[key]:
            for name, text in _by_key(expected[key].get(model, {}), actual[key].get(model, {}), model, tolerance):
                yield Difference(kind, rank, model, name, text)
    for part in expected["state"] | actual["state"]:
        theirs, ours = expected["state"].get(part), actual["state"].get(part)
        if is_optimizer_state(theirs) and is_optimizer_state(ours):
            for number, text in _by_key(theirs["params"], ours["params"], f"{part}.params", tolerance):
                yield Difference(DifferenceKind.LOOSE_WEIGHT, rank, part, f"params.{number}", text)
            for name, text in _by_key(theirs["state"], ours["state"], f"{part}.state", tolerance):
                yield Difference(DifferenceKind.OPTIMIZER_STATE, rank, part, name, text)
        else:
            for text in _under(part, expected["state"], actual["state"], "", tolerance):
                yield Difference(DifferenceKind.OTHER_STATE, rank, part, None, text.removeprefix("."))


def _by_key(expected: dict, actual: dict, path: str, tolerance: Tolerance | None) -> Iterator[tuple[Any, str]]:
    """The differences between two dicts, each behind the key under which it lies."""
    for key in expected | actual:
        for text in _under(key, expected, actual, path, tolerance):
            yield key, text


def _under(key: Any, expected: dict, actual: dict, path: str, tolerance: Tolerance | None) -> Iterator[str]:
    """The differences under one key, which either side may lack."""
    theirs = {key: expected[key]} if key in expected else {}
    ours = {key: actual[key]} if key in actual else {}
    return tree_differences(theirs, ours, path, tolerance)


def tree_differences(expected: Any, actual: Any, path: str, tolerance: Tolerance | None) -> Iterator[str]:
    """The differences between two trees of plain data and tensors, in words."""
    return differences(_with_lazy_tensors(expected), _with_lazy_tensors(actual), path, tolerance=tolerance)


def differ(expected: Any, actual: Any, tolerance: Tolerance | None = None) -> bool:
    """Whether two trees of plain data and tensors differ."""
    return any(tree_differences(expected, actual, "", tolerance))


def _with_lazy_tensors(tree: Any) -> Any:
    if isinstance(tree, torch.Tensor):
        return InMemory.of_tensor(tree)
    if isinstance(tree, dict):
        return {key: _with_lazy_tensors(value) for key, value in tree.items()}
    return [_with_lazy_tensors(item) for item in tree] if isinstance(tree, list) else tree
