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
    """`units` are in the order of the ids."""
    saved.require_same(_settings, first_difference)
    entries = saved.map(lambda rank: rank.entries)
    state: dict[str, Entry] = {}
    for position, placed in enumerate(units):
        state |= _unit_state(checkpoint, placed, entries.map(itemgetter(position)))
    if len(saved) > 1:
        sharded = [position for position, placed in enumerate(units) if placed.held is Held.SHARDED]
        require_distinct(entries.map(lambda rank: [t for p in sharded for t in _tensors(rank[p])]), checkpoint.findings)

    shape = OptimizerState(groups_of(saved.first.plain), [])
    members = [[name for placed in group for name in placed.names] for group in shape.by_group(units)]
    ordered = [name for group in members for name in in_plain_order(checkpoint, group)]
    groups = [Group(group.settings, len(own)) for group, own in zip(shape.groups, members, strict=True)]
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
    groups = enumerate(groups_of(saved.plain))
    return {f"{key} of group {n}": v for n, g in groups for key, v in {**g.settings, "the size": g.size}.items()}


def _unit_state(checkpoint: Checkpoint, placed: Placed, entries: Ranked[Entry]) -> dict[str, Entry]:
    unit = placed.unit
    members = placed.names
    if placed.held is Held.EXPERT:  # each has its own steps, and some may never have run
        alone = Placed(unit, Held.COPIED)
        ranks = (entries.at([position]) for position in range(len(placed.expert_names)))
        return dict(
            zip(members, (e for rank in ranks for e in _unit_state(checkpoint, alone, rank).values()), strict=True)
        )
    entries.require_same(
        lambda entry: {key: repr(v) if isinstance(v, LazyTensor) and v.shape else None for key, v in entry.items()},
        lambda odd, usual: f"in the optimizer state of {unit.key}, {first_difference(odd, usual)}",
    )
    values = {key: _values(checkpoint, placed, key, entries.map(itemgetter(key))) for key in entries.first}
    return {name: {key: own[name] for key, own in values.items()} for name in members}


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
