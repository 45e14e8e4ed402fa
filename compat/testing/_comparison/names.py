"""Match the names in fairscale's models with those in the native ones."""

import re
from collections.abc import Callable, Collection

from compat._torch.modules import WRAPPER_CHILDREN
from compat.testing._snapshots.format import Moment

Renaming = Callable[[str], str]

_PARTITION = re.compile(r"(?<![^.])partitions\.\d+\.")


def names_in(moment: Moment, model: str) -> list[str]:
    """The names of a model's weights and buffers on any rank."""
    names: dict[str, object] = {}
    for snapshot in moment:
        names |= snapshot["weights"].get(model, {}) | snapshot["buffers"].get(model, {})
    return list(names)


def renaming(names: Collection[str], native_names: Collection[str]) -> Renaming:
    """The way to drop wrappers from fairscale's names that fits the native ones best.

    A data-parallel wrapper calls its child `module`, and Pipe its children `partitions`. So may the user's own model.
    A framework's wrapper, such as Lightning's, shows as a prefix of all names.
    """
    ways: list[Renaming] = [_without_compiler, _without_outer_module, _without_any_module]
    ways += [_also_without_partitions(way) for way in ways]
    ways += [_also_with_native_prefix(way, names, native_names) for way in ways]
    return max(ways, key=lambda rename: len(set(map(rename, names)).intersection(native_names)))


def _also_without_partitions(rename: Renaming) -> Renaming:
    return lambda name: _PARTITION.sub("", rename(name))


def _also_with_native_prefix(rename: Renaming, names: Collection[str], native_names: Collection[str]) -> Renaming:
    prefix, native_prefix = _common_prefix([rename(name) for name in names]), _common_prefix(list(native_names))
    return lambda name: native_prefix + rename(name).removeprefix(prefix)


def _common_prefix(names: list[str]) -> str:
    """The path of the innermost module that holds all the names, with its closing dot."""
    prefix = ""
    for children in zip(*(name.split(".")[:-1] for name in names), strict=False):
        if len(set(children)) > 1:
            break
        prefix += f"{children[0]}."
    return prefix


def _without_compiler(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPER_CHILDREN)


def _without_outer_module(name: str) -> str:
    return _without_compiler(name).removeprefix("module.")


def _without_any_module(name: str) -> str:
    return ".".join(part for part in _without_compiler(name).split(".") if part != "module")
