"""The advice that only the kit can give, since it builds, saves and loads the user's parts itself."""

from compat.testing._comparison import advice
from compat.testing._comparison.differences import DifferenceKind, differ
from compat.testing._comparison.moments import Divergence

_BEFORE_THE_FIRST_STEP = [
    (
        {DifferenceKind.SETTINGS},
        "Give the native optimizer the same groups and settings. Its defaults may be other ones.",
    ),
    (
        {DifferenceKind.WEIGHT, DifferenceKind.BUFFER},
        "The weights go to the native model by name. It needs the same names, shapes, dtypes and ties.",
    ),
    (
        {DifferenceKind.LOOSE_WEIGHT},
        "`params` are an optimizer's parameters that are in no model. Build the native optimizer after fully_shard "
        "and parallelize_module, which replace the model's parameters.",
    ),
    (
        {DifferenceKind.OPTIMIZER_STATE, DifferenceKind.OTHER_STATE},
        "Build these in `native` with the arguments that they have in `build`.",
    ),
]


def for_the_shims(divergence: Divergence, steps_taken: int) -> list[str]:
    return advice.for_the_shims(divergence) if steps_taken > 0 else []


def for_plain_torch(divergence: Divergence, steps_taken: int) -> list[str]:
    if steps_taken > 0:
        return advice.for_plain_torch(divergence)
    return [text for causes, text in _BEFORE_THE_FIRST_STEP if not divergence.kinds.isdisjoint(causes)]


def for_a_resume(divergence: Divergence, steps_taken: int) -> list[str]:
    """The advice where a resumed run differs, although the same run agreed from the start."""
    if steps_taken == 0:
        return ["The run without a resume agreed, so the fault is in the saving or the loading."]
    return advice.for_rounding(divergence) or [
        "The run without a resume agreed, and so did what was loaded, so some other state did not come back. "
        "Return all that has state when you build the run, and pick the data of a step by its index."
    ]


def for_a_native_resume(divergence: Divergence, steps_taken: int) -> list[str]:
    if steps_taken == 0 and _has_misplaced_state(divergence):
        return [
            "Parameters got each other's state, because the files have it by position. Give the native optimizer its "
            "parameters in the same order, or describe the old one to compat.checkpoint.load with saved_model=."
        ]
    return for_a_resume(divergence, steps_taken)


def _has_misplaced_state(divergence: Divergence) -> bool:
    """Whether a parameter has the optimizer state that another should have."""
    for theirs, ours in advice.state_pairs(divergence):
        for key, entry in ours.items():
            if differ(theirs.get(key), entry) and not all(differ(other, entry) for other in theirs.values()):
                return True
    return False
