"""What to try when two runs differ after a step. Advice is given only where the differences point to it."""

from typing import Any

from compat.testing._comparison.differences import DifferenceKind, differ
from compat.testing._comparison.moments import Divergence
from compat.testing._snapshots.format import Moment, is_idle, optimizer_states
from compat.testing._verdict import Tolerance

_SIXTEEN_BIT_ROUNDING = Tolerance(atol=1e-4, rtol=0.02)


def for_rounding(divergence: Divergence) -> list[str]:
    """The advice where Adam's state agrees and the weights do not, nor perhaps a batch norm's mean behind them."""
    rest = divergence.without_rounding().kinds
    if divergence.from_rounding and rest <= {DifferenceKind.BUFFER}:
        return [
            "The true gradient of some values is about zero, as for attention's key bias or a bias before a batch "
            "norm, and Adam magnifies the rounding. Give Adam eps=1e-3 for the proof."
        ]
    if rest - {DifferenceKind.BUFFER} == {DifferenceKind.WEIGHT} and _uses_adam(divergence):
        return [
            "Adam's state agrees, so the gradients are within the tolerance. Unless other code writes to the weights, "
            "they are small enough for Adam to magnify rounding. Prove a smaller model, or give Adam eps=1e-3."
        ]
    return []


def _uses_adam(divergence: Divergence) -> bool:
    entries: list[dict[str, Any]] = []
    for theirs, _ in state_pairs(divergence):
        entries += theirs.values()
    return any("exp_avg_sq" in entry for entry in entries)


def for_the_shims(divergence: Divergence) -> list[str]:
    """The advice where a run on the shims differs from fairscale's."""
    return for_rounding(divergence) or [
        "migration_guide/shims.md and fsdp.md list where the shims do as plain torch does, and not as fairscale did."
    ]


def for_plain_torch(divergence: Divergence) -> list[str]:
    """The advice where a run on plain torch differs from fairscale's, for the first cause that fits."""
    kinds = divergence.kinds
    if kinds == {DifferenceKind.RESULT}:
        return ["The training state agrees. Only what the step returns does not."]
    if DifferenceKind.SETTINGS in kinds:
        return ["Give each parameter the settings that it has on fairscale, and step the scheduler at the same time."]
    if _has_split_ranks_with_other_losses(divergence):
        return [
            "The ranks of a model-parallel group had different losses on fairscale too. They need the same data: "
            "draw it from a generator that you seed alike on all of them."
        ]
    if _may_be_sixteen_bit_rounding(divergence):
        return [
            "fairscale ran with mixed_precision, where another order of additions shows far above the tolerance. "
            "Prove the move in float32 first. Then turn it on again, with a tolerance that suits 16 bits."
        ]
    if DifferenceKind.RESULT in kinds:
        return ["The step began from the same weights. Look at its data, its forward pass and all else in its result."]
    return for_rounding(divergence) or _for_an_update(divergence)


def _for_an_update(divergence: Divergence) -> list[str]:
    """The advice where the settings and the step's result agree, and what the optimizer did does not."""
    missing = _entries_that_are_missing(divergence)
    if DifferenceKind.IDLE_DECAY in divergence.kinds or (missing and all(map(is_idle, missing))):
        return [
            "Unused parameters get no gradient, so torch skips them. fairscale's flat shards gave them a zero one, "
            "and so weight decay. To keep that, add 0 * parameter.sum() to the output of the module that has them."
        ]
    if missing or DifferenceKind.NO_GRADIENT in divergence.kinds:
        return [
            "The two sides do not update the same parameters. See that the native optimizer has them, and that they "
            "get gradients. Build it after fully_shard. ZeroRedundancyOptimizer needs a list, not a generator, in a "
            "group."
        ]
    if _are_copies(divergence.expected) and not _are_copies(divergence.actual):
        return [
            "The native ranks no longer hold the same weights. Average the gradients over all of them, "
            "with DistributedDataParallel or fully_shard."
        ]
    if divergence.kinds <= {DifferenceKind.BUFFER, DifferenceKind.OTHER_STATE}:
        return []
    if _has_other_losses(divergence):
        return ["The loss differs too. Look at the data, the forward pass, and how the loss is scaled."]
    return ["Look at what is trained, and at how the gradients are cleared, averaged, scaled and clipped."]


def state_pairs(divergence: Divergence) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """For each optimizer, the state by parameter that it should hold on the first rank, and that it holds."""
    expected, actual = optimizer_states(divergence.expected[0]), optimizer_states(divergence.actual[0])
    return [(expected[name]["state"], actual[name]["state"]) for name in expected if name in actual]


def _entries_that_are_missing(divergence: Divergence) -> list[dict[str, Any]]:
    """fairscale's state of the parameters for which the native optimizers have none."""
    entries = []
    for theirs, ours in state_pairs(divergence):
        entries += [entry for key, entry in theirs.items() if key not in ours]
    return entries


def _are_copies(moment: Moment) -> bool:
    return not any(differ(moment[0]["weights"], other["weights"]) for other in moment[1:])


def _has_other_losses(divergence: Divergence) -> bool:
    for theirs, ours in zip(divergence.expected, divergence.actual, strict=True):
        if "losses" in theirs and differ(theirs["losses"], ours["losses"], divergence.tolerance):
            return True
    return False


def _has_split_ranks_with_other_losses(divergence: Divergence) -> bool:
    """Whether the ranks of one of fairscale's model-parallel groups had different losses."""
    first = divergence.expected[0]
    group: set[int] = set()
    for layout in first.get("layouts", {}).values():
        for split in layout["split"].values():
            group.update(split["ranks"])
    key = "losses" if "losses" in first else "result"
    return any(differ(first[key], divergence.expected[rank][key], divergence.tolerance) for rank in group)


def _may_be_sixteen_bit_rounding(divergence: Divergence) -> bool:
    """Whether the run has mixed precision, and the step's results and losses are as close as that allows."""
    if not divergence.expected[0].get("mixed_precision"):
        return False
    for theirs, ours in zip(divergence.expected, divergence.actual, strict=True):
        if any(differ(theirs[key], ours[key], _SIXTEEN_BIT_ROUNDING) for key in ("result", "losses") if key in theirs):
            return False
    return True
