"""Compare how two optimizers treat each parameter: its group's settings, and whether it is updated at all.

A few steps at a small rate leave such a fault within the tolerance of the weights, so it is looked for directly.
"""

from collections.abc import Iterator
from typing import Any

from compat.testing._comparison.differences import Difference, DifferenceKind, tree_differences
from compat.testing._snapshots.format import (
    NO_GRADIENT,
    SOME_GRADIENT,
    Moment,
    OptimizerMember,
    Snapshot,
    optimizer_states,
)
from compat.testing._verdict import Tolerance

_KERNEL_CHOICES = ("capturable", "differentiable", "foreach", "fused")
_LAST_DIGITS = Tolerance(atol=0, rtol=1e-12)  # two formulas for one schedule differ by this much

_MemberKey = tuple[str | None, str]  # a member's model and name
_GroupPair = tuple[int, int]  # a group of fairscale's optimizer, and one of the other side's


def settings_differences(
    expected: Snapshot, actual: Snapshot, rank: int, tolerance: Tolerance | None, *, is_native: bool
) -> Iterator[Difference]:
    """The settings in which a parameter's group differs. The groups may be cut and ordered in another way."""
    if tolerance is not None and not expected.get("adaptive_rate"):
        tolerance = _LAST_DIGITS
    actual_states = optimizer_states(actual)
    for optimizer, state in optimizer_states(expected).items():
        if optimizer not in actual_states:
            continue
        expected_groups, actual_groups = state["param_groups"], actual_states[optimizer]["param_groups"]
        if "members" in expected:
            pairs = _paired_by_members(expected["members"][optimizer], actual["members"][optimizer])
        else:
            pairs = _paired_by_settings(expected_groups, actual_groups, is_native)
        for (expected_index, actual_index), names in pairs.items():
            theirs, ours = _comparable(expected_groups[expected_index], actual_groups[actual_index], is_native)
            for text in tree_differences(theirs, ours, f"{optimizer}.param_groups.{actual_index}", tolerance):
                yield Difference(
                    DifferenceKind.SETTINGS, rank, optimizer, next(iter(names), None), text + _for_parameters(names)
                )


def _paired_by_members(expected: list[OptimizerMember], actual: list[OptimizerMember]) -> dict[_GroupPair, list[str]]:
    """The pairs of groups that have parameters in common, with the names of those."""
    actual_groups = {_key_of(member): member["group"] for member in actual}
    pairs: dict[_GroupPair, list[str]] = {}
    for member in expected:
        if _key_of(member) in actual_groups:
            pairs.setdefault((member["group"], actual_groups[_key_of(member)]), []).append(_name(_key_of(member)))
    return pairs


def _paired_by_settings(expected: list[Any], actual: list[Any], is_native: bool) -> dict[_GroupPair, list[str]]:
    """An early recording does not say which parameters a group has. Pair each group with an equal one, if any."""

    def distance(pair: _GroupPair) -> int:
        theirs, ours = _comparable(expected[pair[0]], actual[pair[1]], is_native)
        return len(list(tree_differences(theirs, ours, "", None)))

    pairs = []
    for expected_index in range(len(expected)):
        pairs.append(min([(expected_index, index) for index in range(len(actual))], key=distance))
    for actual_index in range(len(actual)):
        pairs.append(min([(index, actual_index) for index in range(len(expected))], key=distance))
    return {pair: [] for pair in pairs}


def _comparable(expected: dict[str, Any], actual: dict[str, Any], is_native: bool) -> tuple[Any, Any]:
    """Two groups with only the settings that must agree. torch adds settings with each release."""
    keys = list(expected)
    if is_native:
        keys = [key for key in keys if key in actual and key not in _KERNEL_CHOICES]
    return {key: expected[key] for key in keys}, {key: actual[key] for key in keys if key in actual}


def _for_parameters(names: list[str]) -> str:
    """The end of a sentence that says which parameters a setting is for."""
    if not names:
        return ""
    return f", for {names[0]}" if len(names) == 1 else f", for {names[0]} and {len(names) - 1} more"


def update_differences(expected: Moment, actual: Moment) -> Iterator[Difference]:
    """The parameters that had a gradient on one side only, where that matters. An optimizer skips the others."""
    for optimizer in expected[0].get("members", {}):
        theirs, ours = _treatments(expected, optimizer), _treatments(actual, optimizer)
        for key in theirs | ours:
            their_gradient, their_decay = theirs.get(key, (NO_GRADIENT, False))
            our_gradient, our_decay = ours.get(key, (NO_GRADIENT, False))
            if (their_gradient == NO_GRADIENT) == (our_gradient == NO_GRADIENT):
                continue
            name = _name(key)
            where = "on fairscale only" if our_gradient == NO_GRADIENT else "here, and not on fairscale"
            has_decay = their_decay if our_gradient == NO_GRADIENT else our_decay  # on the side that updates it
            if SOME_GRADIENT in (their_gradient, our_gradient):
                yield Difference(DifferenceKind.NO_GRADIENT, 0, optimizer, name, f"{optimizer} updates {name} {where}")
            elif has_decay:
                text = f"{optimizer} applies weight decay to the unused {name} {where}"
                yield Difference(DifferenceKind.IDLE_DECAY, 0, optimizer, name, text)


def _treatments(moment: Moment, optimizer: str) -> dict[_MemberKey, tuple[int, bool]]:
    """For each parameter, the most of a gradient that any rank had for it, and whether its group has weight decay."""
    treatments: dict[_MemberKey, tuple[int, bool]] = {}
    for snapshot in moment:
        for member in snapshot["members"].get(optimizer, []):
            treatment = member["gradient"], has_weight_decay(snapshot, optimizer, member)
            treatments[_key_of(member)] = max(treatment, treatments.get(_key_of(member), treatment))
    return treatments


def has_weight_decay(snapshot: Snapshot, optimizer: str, member: OptimizerMember) -> bool:
    return bool(snapshot["state"][optimizer]["param_groups"][member["group"]].get("weight_decay"))


def _key_of(member: OptimizerMember) -> _MemberKey:
    return member["model"], member["name"]


def _name(key: _MemberKey) -> str:
    model, name = key
    return f"params.{name}" if model is None else name
