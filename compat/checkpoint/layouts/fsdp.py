"""How FullyShardedDataParallel cuts parameters into shards, and how `local_metadata_dict()` records it."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from compat.checkpoint.errors import DamagedError
from compat.checkpoint.layouts.names import is_flat_key, join, leaf, parent

_ANY_WORLD = 2**62


def shard_size(numel: int, world_size: int) -> int:
    """The length of every rank's shard, with its padding."""
    return -(-numel // world_size)


def shard_padding(numel: int, world_size: int, rank: int) -> int:
    """The zeros at the end of a rank's shard. Several ranks can have some, and a shard can be all padding."""
    size = shard_size(numel, world_size)
    return size - min(max(numel - rank * size, 0), size)


def world_sizes(numel: int, size: int) -> range:
    """The numbers of ranks that give a unit shards of this size."""
    if size == 0:
        return range(1, 1 if numel else _ANY_WORLD)
    fewest = max(shard_size(numel, size), 1)
    if size > 1:
        return range(fewest, shard_size(numel, size - 1))
    return range(fewest, _ANY_WORLD if numel else 0)


@dataclass(frozen=True)
class Member:
    """A parameter of the plain model, under its full name."""

    name: str
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Unit:
    """One sharded tensor: a wrapper's parameters end to end or, without flattening, one parameter."""

    key: str  # in the local state dict
    members: tuple[Member, ...]
    padding: int | None = None  # of the rank that wrote the metadata

    @cached_property
    def numel(self) -> int:
        return sum(member.numel for member in self.members)

    def spans(self) -> list[tuple[Member, int, int]]:
        """Each member, with its start and stop in the whole unit."""
        spans, start = [], 0
        for member in self.members:
            spans.append((member, start, start + member.numel))
            start += member.numel
        return spans


@dataclass(frozen=True)
class Wrapper:
    """One FSDP wrapper: the path of its module in the plain model, and the units that it owns."""

    path: str
    units: tuple[Unit, ...]
    ties: tuple[tuple[str, str], ...] = ()  # owner and alias, by full name
    expert: bool = False


@dataclass(frozen=True)
class Layout:
    """All wrappers of a model, parents first."""

    wrappers: tuple[Wrapper, ...]
    buffer_names: tuple[str, ...] = ()  # non-persistent ones too
    records_ties: bool = True  # the first generation does not

    @cached_property
    def units(self) -> list[Unit]:
        return [unit for wrapper in self.wrappers for unit in wrapper.units]

    @property
    def members_by_key(self) -> list[tuple[str, tuple[Member, ...]]]:
        """What the ranks of one model all record."""
        return [(unit.key, unit.members) for unit in self.units]

    def without_padding(self) -> "Layout":
        """The layout as all ranks have it."""
        wrappers = (
            replace(wrapper, units=tuple(replace(unit, padding=None) for unit in wrapper.units))
            for wrapper in self.wrappers
        )
        return replace(self, wrappers=tuple(wrappers))


def exchange_leaves(owner: str, alias: str) -> tuple[str, str]:
    """`shared_param_info` has the last components of each pair exchanged. This is its own inverse."""
    return join(parent(owner), leaf(alias)), join(parent(alias), leaf(owner))


def parse_metadata(metadata: Mapping[str, Any], keys: Container[str]) -> Layout:
    """Read either generation. `keys` are the local state dict's: the first generation omits the flat key."""
    try:
        wrappers = tuple(_parse_wrapper(entry, keys) for entry in metadata["param_metadata"])
        buffer_names = tuple(_text(name) for name in metadata.get("buffer_names", ()))
        return Layout(wrappers, buffer_names, all("params" in entry for entry in metadata["param_metadata"]))
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise DamagedError(f"the shard metadata is malformed ({type(error).__name__}: {error})") from None


def _parse_wrapper(entry: Mapping[str, Any], keys: Container[str]) -> Wrapper:
    path = _text(entry["fsdp_path"])
    if "params" in entry:
        units = [
            Unit(join(path, key), _members(path, unit["names"], unit["shapes"], unit["numels"]), int(unit["padding"]))
            for key, unit in entry["params"].items()
        ]
    else:
        units = _first_generation_units(entry, path, keys)
    pairs = (exchange_leaves(owner, alias) for owner, alias in entry.get("shared_param_info", ()))
    ties = tuple((join(path, owner), join(path, alias)) for owner, alias in pairs)
    if any(len(unit.members) != 1 and not is_flat_key(unit.key) for unit in units):
        raise ValueError("a unit that is not flat must hold one parameter")
    return Wrapper(path, tuple(units), ties, bool(entry.get("no_broadcast_optim_state")))


def _first_generation_units(entry: Mapping[str, Any], path: str, keys: Container[str]) -> list[Unit]:
    paddings = [int(padding) for padding in entry["num_padded"]]
    if not paddings:  # owns nothing, though 0.3.7 may repeat an inner wrapper's names here
        return []
    members = _members(path, entry["param_names"], entry["param_shapes"], entry["param_numels"])
    if entry["is_flat"]:
        key = join(path, "flat_param")
        return [Unit(key if key in keys else f"{key}_0", members, paddings[0])]
    return [Unit(member.name, (member,), padding) for member, padding in zip(members, paddings, strict=True)]


def _members(
    path: str, names: Sequence[str], shapes: Sequence[Sequence[int]], numels: Sequence[int]
) -> tuple[Member, ...]:
    members = []
    for name, shape, numel in zip(names, shapes, numels, strict=True):
        member = Member(join(path, _text(name)), tuple(shape))
        if any(type(size) is not int or size < 0 for size in member.shape) or member.numel != numel:
            raise ValueError(f"{member.name} has shape {list(member.shape)} and {numel} elements")
        members.append(member)
    return tuple(members)


def _text(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError("a name is not text")
    return name
