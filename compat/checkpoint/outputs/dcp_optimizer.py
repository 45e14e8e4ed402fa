"""Stock `dcp.load` demands every key and every state that a fresh optimizer of today's torch has."""

from dataclasses import replace
from typing import Any

from compat.checkpoint.contents.checkpoint import Checkpoint, Group, OptimizerState
from compat.checkpoint.errors import AmbiguousError, UnsupportedError, listing
from compat.checkpoint.layouts.algorithms import ADAM, DECOUPLED, SGD, algorithm_of
from compat.checkpoint.layouts.optimizer import Entry
from compat.checkpoint.options import option
from compat.checkpoint.tensors.dtypes import FLOAT32
from compat.checkpoint.tensors.lazy import LazyTensor, Zeros
from compat.checkpoint.transforms import steps


def completed_for_dcp(checkpoint: Checkpoint) -> OptimizerState | None:
    optimizer = checkpoint.optimizer
    if optimizer is None:
        return None
    if optimizer.names is None:
        raise AmbiguousError(
            "the optimizer state has positions and no names, and dcp needs names",
            advice=f"Pass {option('model')} with a callable that returns (model, optimizer) as the saving run built "
            f"them. Or convert to pt, or pass {option('weights_only')}.",
        )
    groups = [_with_todays_keys(checkpoint, index, group) for index, group in enumerate(optimizer.groups)]
    entries = []
    for group, names, states in zip(
        groups, optimizer.by_group(optimizer.names), optimizer.by_group(optimizer.entries), strict=True
    ):
        entries += _with_state_for_all(checkpoint, group.settings, dict(zip(names, states, strict=True)))
    return replace(optimizer, groups=groups, entries=entries)


def _with_todays_keys(checkpoint: Checkpoint, index: int, group: Group) -> Group:
    added = dict(algorithm_of(group.settings).later_keys)
    given = checkpoint.model.group_settings if checkpoint.model else []
    model_settings = given[min(index, len(given) - 1)] if given else {}
    added |= {
        key: value
        for key, value in model_settings.items()
        if isinstance(value, bool | int | float | str | tuple | None)
    }
    return group._replace(settings={**group.settings, **{k: v for k, v in added.items() if k not in group.settings}})


def review_weight_decay(checkpoint: Checkpoint) -> None:
    """Stock `dcp.load` overwrites the live setting, and old files do not say whether they are Adam's or AdamW's.

    False serves both, since AdamW turns it on again as it loads. Inside ZeroRedundancyOptimizer it cannot, and that is
    where state by position goes.
    """
    optimizer, model = checkpoint.optimizer, checkpoint.model
    if optimizer is None or (model is not None and model.group_settings):
        return
    decaying = [group.settings for group in optimizer.groups if group.settings.get("weight_decay")]
    if not any(DECOUPLED in algorithm_of(settings).later_keys and DECOUPLED not in settings for settings in decaying):
        return
    advice = f"Pass {option('model')} with a callable that returns (model, optimizer)."
    if optimizer.positional and checkpoint.origin.files:
        cause = "does not say whether its weight decay was Adam's or AdamW's, and dcp has to"
        raise AmbiguousError(cause, advice=f"{advice} Or convert to pt.")
    checkpoint.findings.assume(
        f"The state goes into a plain Adam or AdamW, so the output has {DECOUPLED}=False. For any other: {advice}",
        as_notice_too=True,
    )


def _with_state_for_all(checkpoint: Checkpoint, settings: dict[str, Any], state: dict[str, Entry]) -> list[Entry]:
    """A parameter that never had a gradient gets the state from which its first step comes out the same."""
    keys = _keys_that_start_as_zeros(settings)
    if keys is None:
        _require_state_for_trained(checkpoint, settings, state)
        return list(state.values())
    moments = (entry[keys[-1]] for entry in state.values() if keys and isinstance(entry.get(keys[-1]), LazyTensor))
    dtype = next((moment.dtype for moment in moments), None)

    counts_in_ints = steps.are_ints(checkpoint.optimizer)

    def zeros(name: str) -> Entry:
        weight, step = checkpoint.weights[name], 0 if counts_in_ints else Zeros(FLOAT32, ())
        return {key: step if key == "step" else Zeros(dtype or weight.dtype, weight.shape) for key in keys}

    return [entry or zeros(name) for name, entry in state.items()]


def _keys_that_start_as_zeros(settings: dict[str, Any]) -> list[str] | None:
    """The keys of a parameter's state, or None for an algorithm whose first step differs from one after zeros."""
    algorithm = algorithm_of(settings)
    if algorithm is ADAM:
        return ["step", "exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if settings["amsgrad"] else [])]
    if algorithm is SGD and not settings["momentum"]:
        return []
    return ["momentum_buffer"] if algorithm is SGD and not settings["dampening"] else None


def _require_state_for_trained(checkpoint: Checkpoint, settings: dict[str, Any], state: dict[str, Entry]) -> None:
    known = checkpoint.model.parameters if checkpoint.model else {}
    if lacking := [name for name, entry in state.items() if not entry and (name not in known or known[name].trainable)]:
        algorithm = algorithm_of(settings)
        raise UnsupportedError(
            f"dcp needs optimizer state for every parameter, {listing(lacking)} had none, and for "
            f"{'SGD with dampening' if algorithm is SGD else algorithm.name} no made-up state is exact",
            advice=f"Convert to pt. If those parameters are frozen, pass {option('model')} with them frozen.",
        )
