"""List an optimizer's parameters by their names in the models."""

from typing import NamedTuple

import torch
from torch.optim import Optimizer

from compat.testing._snapshots.format import OptimizerMember
from compat.testing._snapshots.kinds import grouped_parameters, parameters_of
from compat.testing._snapshots.step_log import StepLog

FlatSlices = dict[str, slice]  # the slices that parameters take up in a flat shard


class ParameterPlace(NamedTuple):
    """Where in the models a parameter is."""

    model: str
    name: str
    pieces: FlatSlices | None = None  # if it is a flat shard


def members_of(
    optimizer: Optimizer, places: dict[torch.Tensor, ParameterPlace], log: StepLog, averaged: set[torch.Tensor]
) -> list[OptimizerMember]:
    """A member for each parameter of an optimizer, and for a flat shard one for each parameter in it."""
    members = []
    loose_count = 0
    for group, parameter in grouped_parameters(optimizer):
        model, name, pieces = places.get(parameter, (None, str(loose_count), None))
        if model is None:
            loose_count += 1
        for member in [name] if pieces is None else pieces:
            gradient = log.kind_of_gradient(parameter, None if pieces is None else pieces[member])
            is_averaged = parameter in averaged
            members.append(
                OptimizerMember(model=model, name=member, group=group, gradient=gradient, is_averaged=is_averaged)
            )
    return members


def loose_gradients(
    optimizer: Optimizer, places: dict[torch.Tensor, ParameterPlace], log: StepLog
) -> dict[str, torch.Tensor]:
    """The gradients of an optimizer's parameters that are in no model."""
    loose = [parameter for parameter in parameters_of(optimizer) if parameter not in places]
    return log.gradients_of((f"params.{number}", parameter) for number, parameter in enumerate(loose))
