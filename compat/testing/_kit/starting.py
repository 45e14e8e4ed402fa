"""Give the native models fairscale's initial weights."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch

from compat.checkpoint import load
from compat.checkpoint.layouts.names import EXTRA_STATE, leaf
from compat.testing._kit.parts import loose_parameters
from compat.testing._snapshots.format import Snapshot
from compat.testing._snapshots.kinds import models_in, optimizers_in


def load_initial_weights(parts: dict[str, Any], start: Snapshot) -> None:
    """Load what fits of a whole snapshot. The comparison before the first step names the rest."""
    for name, model in models_in(parts).items():
        state = start["weights"][name] | start["buffers"][name]
        tensors = {key: value for key, value in state.items() if leaf(key) != EXTRA_STATE}
        if tensors:
            _load_tensors(model, tensors)
    values: list[torch.Tensor] = []
    for name in optimizers_in(parts):
        values += start["state"][name]["params"].values()
    for parameter, value in zip(loose_parameters(parts), values, strict=False):
        if parameter.shape == value.shape:
            parameter.detach().copy_(value)


def _load_tensors(model: torch.nn.Module, tensors: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*was loaded in part")
        path = Path(scratch, "initial.pt")
        torch.save({"model": tensors}, path)
        load(path, model, strict=False, key="model")
