"""Stock `dcp.load` demands every key and every state that a fresh optimizer of today's torch has."""

from dataclasses import replace
from typing import Any

from compat.checkpoint.contents import Checkpoint, Group, OptimizerState
from compat.checkpoint.errors import AmbiguousError, UnsupportedError, listing
from compat.checkpoint.layouts.algorithms import ADAM, DECOUPLED, SGD, algorithm_of
from compat.checkpoint.layouts.optimizer import Entry
from compat.checkpoint.tensors.dtypes import FLOAT32
from compat.checkpoint.tensors.lazy import LazyTensor, Zeros


def completed_for_dcp(checkpoint: Checkpoint) -> OptimizerState | None:
    optimizer = checkpoint.optimizer
    if optimizer is None:
        return None
    if optimizer.names is None:
        raise AmbiguousError(
            "the optimizer state has positions and no names, and dcp needs names",
            advice="Pass --model with a callable that returns (model, optimizer) as the saving run built them. "
            "Or convert to pt, or pass --weights-only.",
        )
    groups = [_with_todays_keys(checkpoint, index, group) for index, group in enumerate(optimizer.groups)]
    entries = []
    for group, names, own in zip(
        groups, optimizer.by_group(optimizer.names), optimizer.by_group(optimizer.entries), strict=True
    ):
        entries += _with_state_for_all(checkpoint, group.settings, dict(zip(names, own, strict=True)))
    return replace(optimizer, groups=groups, entries=entries)


def _with_todays_keys(checkpoint: Checkpoint, index: int, group: Group) -> Group:
    added = dict(algorithm_of(group.settings).later_keys)
    given = checkpoint.model.group_settings if checkpoint.model else []
    own = given[min(index, len(given) - 1)] if given else {}
    added |= {key: value for key, value in own.items() if isinstance(value, bool | int | float | str | tuple | None)}
    if DECOUPLED in added and DECOUPLED not in {*own, *group.settings} and group.settings.get("weight_decay"):
        checkpoint.findings.notice(
            f"The files do not say whether weight decay was decoupled, so the output has {DECOUPLED}=False. That is "
            "right for Adam and for AdamW, which sets it when it loads. For Adam with that option, or for AdamW inside "
            "ZeroRedundancyOptimizer, pass --model with the optimizer."
        )
    return group._replace(settings={**group.settings, **{k: v for k, v in added.items() if k not in group.settings}})


def _with_state_for_all(checkpoint: Checkpoint, settings: dict[str, Any], state: dict[str, Entry]) -> list[Entry]:
    """A parameter that never had a gradient gets the state from which its first step comes out the same."""
    keys = _keys_that_start_as_zeros(settings)
    if keys is None:
        _require_state_for_trained(checkpoint, settings, state)
        return list(state.values())
    moments = (entry[keys[-1]] for entry in state.values() if keys and isinstance(entry.get(keys[-1]), LazyTensor))
    dtype = next((moment.dtype for moment in moments), None)

    def zeros(name: str) -> Entry:
        weight = checkpoint.weights[name]
        return {
            key: Zeros(FLOAT32, ()) if key == "step" else Zeros(dtype or weight.dtype, weight.shape) for key in keys
        }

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
            advice="Convert to pt. If those parameters are frozen, pass --model with them frozen.",
        )
