"""What a snapshot holds. Recordings store snapshots, so keys may be added, and never changed.

A snapshot describes the parts of a run: models, optimizers and other things with state, each under its own name.

    weights, buffers   by model, and then by name. Of a flat shard, each parameter's piece has the parameter's name
    state              by any other part. An optimizer's has "state" by parameter, "param_groups" without the
                       parameters, and "params": the values of the loose parameters, which are in no model
    result             what the user's `step` returned
    members            by optimizer, a `OptimizerMember` for each parameter
    losses             the scalars that were backpropagated since the last snapshot
    gradients          those that this rank's optimizers used, laid out like the weights. A loose one is under its
                       optimizer

A local snapshot also has these. The last three are noted only on fairscale.

    owners             by optimizer, the model and the parameter behind each key of its state
    peers              by sharded optimizer, the ranks that share its state
    layouts            by model, how the ranks cut its tensors
    mixed_precision    whether any FSDP wrapper has it on
    adaptive_rate      whether AdaScale computed the learning rate

A whole snapshot has these instead.

    ties               by model, the first name behind each name of a parameter
    trains             by optimizer, the models that have its parameters

Early recordings have only the first three rows, and perhaps "owners", "layouts" and "mixed_precision". Later ones
may lack "gradients".
"""

from typing import Any, TypedDict

import torch

Snapshot = dict[str, Any]
Moment = list[Snapshot]  # the snapshots that all ranks took after one step

NO_GRADIENT, ZERO_GRADIENT, SOME_GRADIENT = range(3)


class OptimizerMember(TypedDict):
    """A parameter of an optimizer. A loose one has no model, and its number among the loose ones as its name."""

    model: str | None
    name: str
    group: int
    gradient: int  # what this rank's optimizer had for it in the last step: one of the three constants above
    is_averaged: bool  # whether a data-parallel wrapper averages its gradient over several ranks


def is_optimizer_state(state: Any) -> bool:
    """Whether a part's state in a snapshot is that of an optimizer."""
    return isinstance(state, dict) and state.keys() == {"state", "param_groups", "params"}


def optimizer_states(snapshot: Snapshot) -> dict[str, dict[str, Any]]:
    """The state of each optimizer in a snapshot, by the optimizer's name."""
    return {name: state for name, state in snapshot["state"].items() if is_optimizer_state(state)}


def is_idle(entry: dict[str, Any]) -> bool:
    """Whether a parameter's optimizer state shows that its gradient has always been zero."""
    return not any(value.any() for key, value in entry.items() if key != "step" and torch.is_tensor(value))


def state_key(model: str | None, name: str, model_count: int) -> str:
    """The key of a parameter in the optimizer state of a whole snapshot."""
    if model is None:
        return f"params.{name}"
    return name if model_count == 1 else f"{model}.{name}"
