"""Match the names in fairscale's models with those in the native ones."""

import re
from collections.abc import Callable, Collection

from compat._torch.modules import WRAPPER_CHILDREN
from compat.testing._snapshots import Snapshot

Renaming = Callable[[str], str]

_PARTITION = re.compile(r"(?<![^.])partitions\.\d+\.")


def names_in(snapshots: list[Snapshot], model: str) -> list[str]:
    """The names of a model's weights and buffers on any rank."""
    tables = [snapshot[kind].get(model, {}) for kind in ("weights", "buffers") for snapshot in snapshots]
    return list(dict.fromkeys(name for table in tables for name in table))


def renaming(names: Collection[str], native_names: Collection[str]) -> Renaming:
    """The way to drop wrappers from fairscale's names that fits the native ones best.

    A data-parallel wrapper calls its child `module`, and Pipe its children `partitions`. So may the user's own model.
    """
    ways: list[Renaming] = [_without_compiler, _without_outer_module, _without_any_module]
    ways += [_also_without_partitions(way) for way in ways]
    return max(ways, key=lambda rename: len(set(map(rename, names)).intersection(native_names)))


def _also_without_partitions(rename: Renaming) -> Renaming:
    return lambda name: _PARTITION.sub("", rename(name))


def _without_compiler(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPER_CHILDREN)


def _without_outer_module(name: str) -> str:
    return _without_compiler(name).removeprefix("module.")


def _without_any_module(name: str) -> str:
    return ".".join(part for part in _without_compiler(name).split(".") if part != "module")
