"""What to try when two runs differ. Each piece of advice is given only where the differences point to it."""

from typing import Any, NamedTuple

import torch

from compat.checkpoint.tensors.compare import Tolerance
from compat.testing._comparison import Difference, Kind, tree_differences
from compat.testing._snapshots import Snapshot, is_idle, is_optimizer_state

_ROUNDING_SQUARED = 1e-12  # Adam's second moment stays below this where the gradient is only rounding

_SIXTEEN_BIT_ROUNDING = Tolerance(atol=1e-4, rtol=0.02)

_BEFORE_THE_FIRST_STEP = [
    ({Kind.SETTINGS}, "Give the native optimizer the same groups and settings. Its defaults may be other ones."),
    (
        {Kind.WEIGHT, Kind.BUFFER},
        "The weights go to the native model by name. It needs the same names, shapes, dtypes and ties.",
    ),
    (
        {Kind.LOOSE_WEIGHT},
        "`params` are an optimizer's parameters that are in no model. Build the native optimizer after fully_shard "
        "and parallelize_module, which replace the model's parameters.",
    ),
    ({Kind.OPTIMIZER_STATE, Kind.OTHER_STATE}, "Build these in `native` with the arguments that they have in `build`."),
]


class Divergence(NamedTuple):
    """The first moment at which two runs differ."""

    steps_taken: int  # since the run started or resumed
    expected: list[Snapshot]  # by rank
    actual: list[Snapshot]
    found: list[list[Difference]]
    tolerance: Tolerance | None

    @property
    def kinds(self) -> set[Kind]:
        return {difference.kind for own in self.found for difference in own}


def for_the_shims(divergence: Divergence) -> list[str]:
    if not _is_magnified_rounding(divergence):
        return []
    return [
        "The true gradient of these values is about zero, as for attention's key bias or a bias before a batch norm, "
        "and Adam magnifies the rounding. Give Adam eps=1e-3 in this test."
    ]


def for_a_resume(divergence: Divergence) -> list[str]:
    if divergence.steps_taken == 0:
        return ["The run without a resume agreed, so the fault is in the saving or the loading."]
    return for_the_shims(divergence) or [
        "The run without a resume agreed, and so did what was loaded, so some other state did not come back. "
        "Return all that has state when you build the run, and pick the data of a step by its index."
    ]


def for_a_native_resume(divergence: Divergence) -> list[str]:
    if divergence.steps_taken == 0 and _has_misplaced_state(divergence):
        return [
            "Parameters got each other's state, because the files have it by position. Give the native optimizer its "
            "parameters in the same order, or describe the old one to compat.checkpoint.load with saved_model=."
        ]
    return for_a_resume(divergence)


def for_plain_torch(divergence: Divergence) -> list[str]:
    kinds = divergence.kinds
    if divergence.steps_taken == 0:
        return [advice for causes, advice in _BEFORE_THE_FIRST_STEP if not kinds.isdisjoint(causes)]
    if kinds == {Kind.RESULT}:
        return ["The training state agrees. Only what the step returns does not."]
    if Kind.SETTINGS in kinds:
        return ["The settings agreed before this step. Change them, or step the scheduler, as on fairscale."]
    if _has_split_ranks_with_other_results(divergence):
        return [
            "The ranks of a model-parallel group returned different results on fairscale too. They need the same "
            "data, and a step is seeded by rank: draw it from a generator that you seed by the index."
        ]
    if _may_be_sixteen_bit_rounding(divergence):
        return [
            "fairscale ran with mixed_precision, where another order of additions shows far above the tolerance. "
            "Prove the move in float32 first. Then turn it on again, with a tolerance that suits 16 bits."
        ]
    if Kind.RESULT in kinds:
        return ["The step began from the same weights. Look at its data, its forward pass and all else in its result."]
    return for_the_shims(divergence) or _for_an_update(divergence)


def _for_an_update(divergence: Divergence) -> list[str]:
    """The advice for a step that returned the same, and left another state."""
    if _only_unused_weights_differ(divergence):
        return [
            "These parameters get no gradient, so torch skips them. fairscale's flat shards gave them a zero one, "
            "and so weight decay. To keep that, add 0 * parameter.sum() to the output of the module that has them."
        ]
    if any(theirs.keys() - ours.keys() for theirs, ours in _optimizer_states(divergence)):
        return [
            "The native optimizer did not update the parameters whose state is missing. See that it has them, and "
            "that they get gradients. ZeroRedundancyOptimizer needs a list, not a generator, in a group."
        ]
    tolerance = divergence.tolerance
    if _are_copies(divergence.expected, tolerance) and not _are_copies(divergence.actual, tolerance):
        return [
            "The native ranks no longer hold the same weights. Average the gradients over all of them, "
            "with DistributedDataParallel or fully_shard."
        ]
    if divergence.kinds <= {Kind.BUFFER, Kind.OTHER_STATE}:
        return []
    return ["Look at what is trained, and at how the gradients are cleared, averaged, scaled and clipped."]


def _optimizer_states(divergence: Divergence) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """The state by parameter that each optimizer should hold on the first rank, and that it holds."""
    expected, actual = divergence.expected[0]["state"], divergence.actual[0]["state"]
    return [(state["state"], actual[name]["state"]) for name, state in expected.items() if is_optimizer_state(state)]


def _has_misplaced_state(divergence: Divergence) -> bool:
    def is_same(first: Any, second: Any) -> bool:
        return not any(tree_differences(first, second, "", None))

    return any(
        not is_same(theirs.get(key), entry) and any(is_same(other, entry) for other in theirs.values())
        for theirs, ours in _optimizer_states(divergence)
        for key, entry in ours.items()
    )


def _are_copies(snapshots: list[Snapshot], tolerance: Tolerance | None) -> bool:
    first = snapshots[0]["weights"]
    return not any(any(tree_differences(first, other["weights"], "", tolerance)) for other in snapshots[1:])


def _has_split_ranks_with_other_results(divergence: Divergence) -> bool:
    first = divergence.expected[0]
    splits = [split for layout in first.get("layouts", {}).values() for split in layout["split"].values()]
    peers = [divergence.expected[rank] for rank in {rank for split in splits for rank in split["ranks"]}]
    return Kind.RESULT in divergence.kinds and any(
        any(tree_differences(first["result"], peer["result"], "", divergence.tolerance)) for peer in peers
    )


def _may_be_sixteen_bit_rounding(divergence: Divergence) -> bool:
    """Whether the run has mixed precision, and the step's results are as close as that allows."""
    pairs = zip(divergence.expected, divergence.actual, strict=True)
    return divergence.expected[0].get("mixed_precision", False) and not any(
        any(tree_differences(theirs["result"], ours["result"], "", _SIXTEEN_BIT_ROUNDING)) for theirs, ours in pairs
    )


def _only_unused_weights_differ(divergence: Divergence) -> bool:
    if divergence.kinds != {Kind.WEIGHT}:
        return False
    return all(
        any(map(is_idle, _entries(snapshot, difference)))
        for snapshot, own in zip(divergence.expected, divergence.found, strict=True)
        for difference in own
    )


def _is_magnified_rounding(divergence: Divergence) -> bool:
    """Whether only weights differ, and only in values whose gradient Adam has seen to be next to nothing."""
    if divergence.kinds != {Kind.WEIGHT} or divergence.steps_taken == 0:
        return False
    atol, rtol = divergence.tolerance or (0, 0)
    for expected, actual, own in zip(divergence.expected, divergence.actual, divergence.found, strict=True):
        for difference in own:
            theirs, ours = (run["weights"].get(difference.part, {}).get(difference.name) for run in (expected, actual))
            if not (torch.is_tensor(theirs) and torch.is_tensor(ours) and theirs.shape == ours.shape):
                return False
            is_off = ~torch.isclose(ours.double(), theirs.double(), rtol, atol)
            entries = [entry for snapshot in divergence.expected for entry in _entries(snapshot, difference)]
            if not any(_saw_only_rounding(entry, is_off) for entry in entries):
                return False
    return True


def _saw_only_rounding(entry: dict[str, Any], where: torch.Tensor) -> bool:
    squares = entry.get("exp_avg_sq")
    if not torch.is_tensor(squares) or squares.shape != where.shape or not squares.any():
        return False
    return bool((squares[where] < _ROUNDING_SQUARED).all())


def _entries(snapshot: Snapshot, weight: Difference) -> list[dict[str, Any]]:
    """The optimizer state of a weight, whose key may start with the model's name."""
    states = [state["state"] for state in snapshot["state"].values() if is_optimizer_state(state)]
    return [state[key] for state in states for key in (weight.name, f"{weight.part}.{weight.name}") if key in state]
