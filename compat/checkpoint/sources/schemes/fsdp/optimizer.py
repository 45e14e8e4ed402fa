"""Join the ranks' optimizer shards. Each id is one unit, and its state is cut like the unit's weights."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from compat.checkpoint.combining import replicas
from compat.checkpoint.combining.fsdp_shards import Held, Placed
from compat.checkpoint.combining.ranked import Ranked, first_difference, require_distinct, show
from compat.checkpoint.contents.advice import ONE_SAVE, or_weights_only
from compat.checkpoint.contents.checkpoint import Checkpoint, Group, OptimizerState
from compat.checkpoint.errors import UnsupportedError
from compat.checkpoint.layouts.fsdp import shard_padding
from compat.checkpoint.layouts.optimizer import Entry
from compat.checkpoint.options import option
from compat.checkpoint.sources.saved.saved_optimizer import SavedOptimizer, groups_of
from compat.checkpoint.sources.schemes.fsdp.world_size import require_zero_padding
from compat.checkpoint.tensors.lazy import LazyTensor

_ZERO_IN_PADDING = ("exp_avg_sq", "momentum_buffer", "square_avg")


def join_optimizer(checkpoint: Checkpoint, saved: Ranked[SavedOptimizer], units: list[Placed]) -> OptimizerState:
    """Make a plain optimizer's state of the ranks' shards. `units` are in the order of the ids."""
    saved.require_same(_settings, first_difference)
    entries = saved.map(lambda rank: rank.entries)
    state: dict[str, Entry] = {}
    for position, placed in enumerate(units):
        state |= _unit_state(checkpoint, placed, entries.map(itemgetter(position)))
    if len(saved) > 1:
        sharded = [position for position, placed in enumerate(units) if placed.held is Held.SHARDED]

        def shards_of(rank: list[Entry]) -> list[LazyTensor]:
            return [tensor for position in sharded for tensor in _tensors(rank[position])]

        require_distinct(entries.map(shards_of), checkpoint.findings)

    of_units = OptimizerState(groups_of(saved.first.plain), [])
    groups, ordered = [], []
    for group, group_units in zip(of_units.groups, of_units.by_group(units), strict=True):
        members = [name for placed in group_units for name in placed.names]
        groups.append(Group(group.settings, len(members)))
        ordered += in_plain_order(checkpoint, members)
    return OptimizerState(groups, [state[name] for name in ordered], ordered)


def in_plain_order(checkpoint: Checkpoint, members: Sequence[str]) -> list[str]:
    """One group's names, as the plain optimizer would list them."""
    listed = (checkpoint.model.groups if checkpoint.model else None) or []
    if len(members) < 2:  # some scripts have a group for each parameter
        return list(members)
    wanted = set(members)
    order = next((group for group in listed if wanted.issuperset(group) and set(group) == wanted), checkpoint.weights)
    position = {name: index for index, name in enumerate(order)}
    return sorted(members, key=lambda name: position.get(name, len(position)))


def _tensors(entry: Entry) -> list[LazyTensor]:
    return [value for key, value in entry.items() if key != "step" and isinstance(value, LazyTensor) and value.shape]


def _settings(saved: SavedOptimizer) -> dict[str, Any]:
    """The settings and the size of every group, under keys that a message can show."""
    labelled = {}
    for number, group in enumerate(groups_of(saved.plain)):
        for key, value in {**group.settings, "the size": group.size}.items():
            labelled[f"{key} of group {number}"] = value
    return labelled


def _unit_state(checkpoint: Checkpoint, placed: Placed, entries: Ranked[Entry]) -> dict[str, Entry]:
    """Cut the ranks' state for one unit into the state of each of its members."""
    unit = placed.unit
    members = placed.names
    if placed.held is Held.EXPERT:  # each has its own steps, and some may never have run
        alone = Placed(unit, Held.COPIED)
        of_members: list[Entry] = []
        for position in range(len(placed.expert_names)):
            of_members += _unit_state(checkpoint, alone, entries.at([position])).values()
        return dict(zip(members, of_members, strict=True))
    entries.require_same(
        lambda entry: {key: repr(v) if isinstance(v, LazyTensor) and v.shape else None for key, v in entry.items()},
        lambda odd, usual: f"in the optimizer state of {unit.key}, {first_difference(odd, usual)}",
    )
    state: dict[str, Entry] = {name: {} for name in members}
    for key in entries.first:
        for name, value in _values(checkpoint, placed, key, entries.map(itemgetter(key))).items():
            state[name][key] = value
    return state


def _values(checkpoint: Checkpoint, placed: Placed, key: str, ranks: Ranked[Any]) -> dict[str, Any]:
    """One item of a unit's state, for each of its members."""
    unit, value, label = placed.unit, ranks.first, f"{key} of {placed.unit.key}"
    if isinstance(value, LazyTensor) and value.shape and key != "step" and value.numel in placed.sizes(len(ranks)):
        if placed.held is Held.COPIED and value.numel == unit.numel:
            copied = ranks.map(lambda tensor: {label: tensor})
            replicas.compare_weights(copied, [label], checkpoint.findings, 0, replicas.expert_refusal)
        elif key in _ZERO_IN_PADDING and shard_padding(unit.numel, len(ranks), len(ranks) - 1):
            shards = ranks.map(lambda tensor: {unit.key: tensor})
            checkpoint.findings.check(lambda: require_zero_padding(shards, [unit], f" {or_weights_only()}"))
        return placed.unflatten(ranks.values)
    if (len(ranks) > 1 or len(unit.members) > 1) and _describes_the_shard(value):
        cause = f"the optimizer state {label} is not elementwise, so it has no per-parameter form"
        raise UnsupportedError(
            cause, file=ranks.files[0], advice=f"Pass {option('weights_only')} to convert the weights."
        )
    ranks.require_same(
        lambda scalar: scalar,
        lambda odd, usual: f"{label} is {show(odd)} here and {show(usual)} there",
        ONE_SAVE if key == "step" else f"{ONE_SAVE} {or_weights_only()}",
    )
    return dict.fromkeys(placed.names, value)


def _describes_the_shard(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_describes_the_shard, value.values() if isinstance(value, dict) else value))
    return isinstance(value, LazyTensor) and value.numel > 1
