"""A copy of one rank's training state as plain data, with the pieces of flat shards under their parameters' names."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from compat.checkpoint.layouts.names import is_flat_key, join, unwrapped
from compat.checkpoint.layouts.optimizer import settings
from compat.testing._parts import is_fsdp, is_sharded_optimizer, local_state, models_in, parameters_of

# A snapshot has "weights" and "buffers" by model, "state" by any other part, and the step's "result". "owners" has, by
# optimizer, the model and the parameter behind each key of its state. fairscale's also have "layouts", by model, and
# "mixed_precision". Early recordings lack the last three.
Snapshot = dict[str, Any]
_Pieces = dict[str, slice]


class _Place(NamedTuple):
    """Where in the models a parameter is."""

    model: str | None
    name: str
    pieces: _Pieces | None  # if it is a flat shard


def take_snapshot(parts: dict[str, Any], result: Any) -> Snapshot:
    snapshot: Snapshot = {"weights": {}, "buffers": {}, "state": {}, "owners": {}, "result": plain(result)}
    models = models_in(parts)
    places: dict[torch.Tensor, _Place] = {}
    for name, model in models.items():
        pieces = _flat_pieces(model)
        for key, parameter in model.named_parameters():
            places.setdefault(parameter, _Place(name, unwrapped(key), pieces.get(unwrapped(key))))
        snapshot["weights"][name], snapshot["buffers"][name] = _weights_and_buffers(model, pieces)
    for name, part in parts.items():
        if isinstance(part, Optimizer):
            snapshot["state"][name], snapshot["owners"][name] = _optimizer_state(part, places)
        elif name not in models:
            snapshot["state"][name] = plain(local_state(part))
    return snapshot


def _weights_and_buffers(model: nn.Module, pieces: dict[str, _Pieces]) -> tuple[dict[str, Any], dict[str, Any]]:
    buffer_names = {unwrapped(key) for key, _ in model.named_buffers(remove_duplicate=False)}
    weights, buffers = {}, {}
    for key, value in plain(local_state(model)).items():
        if key in buffer_names:
            buffers[key] = value
        elif key in pieces:
            weights.update({member: value[piece] for member, piece in pieces[key].items()})
        else:
            weights[key] = value
    return weights, buffers


def _flat_pieces(model: nn.Module, path: str = "") -> dict[str, _Pieces]:
    """The slices that parameters take up in each flat shard, by the shard's key. Padding belongs to none."""
    if not is_fsdp(model):
        children = (_flat_pieces(child, join(path, name)) for name, child in model.named_children())
        return {key: pieces for child in children for key, pieces in child.items()}
    root: Any = model
    wrappers: dict[str, Any] = {unwrapped(name): module for name, module in root.named_modules() if is_fsdp(module)}
    found: dict[str, _Pieces] = {}
    for metadata in root.local_metadata_dict()["param_metadata"]:
        wrapper, prefix = wrappers[metadata["fsdp_path"]], join(path, metadata["fsdp_path"])
        for key, unit in metadata["params"].items():
            if is_flat_key(key):
                found[join(prefix, key)] = _pieces_of_unit(unit, prefix, wrapper.rank, wrapper.world_size)
    return found


def _pieces_of_unit(unit: dict[str, Any], prefix: str, rank: int, world_size: int) -> _Pieces:
    length = math.ceil(sum(unit["numels"]) / world_size)
    start, pieces = -rank * length, {}
    for name, numel in zip(unit["names"], unit["numels"], strict=True):
        if max(start, 0) < min(start + numel, length):
            pieces[join(prefix, unwrapped(name))] = slice(max(start, 0), min(start + numel, length))
        start += numel
    return pieces


def _optimizer_state(optimizer: Any, places: dict[torch.Tensor, _Place]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The state that this rank holds, and the model and the parameter behind each of its keys."""
    held = optimizer.optim.state if is_sharded_optimizer(optimizer) else optimizer.state
    state: dict[str, Any] = {}
    owners: dict[str, Any] = {}
    weights: dict[int, Any] = {}
    for position, parameter in enumerate(parameters_of(optimizer)):
        if parameter not in places:
            weights[position] = plain(parameter)
        model, name, pieces = places.get(parameter, _Place(None, str(position), None))
        if entry := plain(held.get(parameter)):
            for member, piece in ({name: None} if pieces is None else pieces).items():
                unique = f"{member} ({position})" if member in state else member  # two models may share names
                state[unique] = {key: _cut(value, piece, parameter) for key, value in entry.items()}
                owners[unique] = [model, member]
    groups = [plain(settings(group)) for group in optimizer.param_groups]
    return {"state": state, "param_groups": groups, "params": weights}, owners


def is_optimizer_state(state: Any) -> bool:
    """Whether a part's state in a snapshot is that of an optimizer."""
    return isinstance(state, dict) and state.keys() == {"state", "param_groups", "params"}


def is_idle(entry: dict[str, Any]) -> bool:
    """Whether a parameter's optimizer state shows that its gradient has always been zero."""
    return not any(value.any() for key, value in entry.items() if key != "step" and torch.is_tensor(value))


def _cut(value: Any, piece: slice | None, shard: torch.Tensor) -> Any:
    return value[piece] if piece is not None and torch.is_tensor(value) and value.shape == shard.shape else value


def plain(value: Any, *, whole: bool = False) -> Any:
    """A copy of a value that `torch.load` takes with its defaults. Of other objects, only the class's name remains.

    A DTensor becomes this rank's part or, with `whole`, all of it. Every rank then has to make the call.
    """
    if isinstance(value, DTensor):
        value = value.full_tensor() if whole else value.to_local()
    if isinstance(value, torch.Tensor):
        return value.data.to_dense().to("cpu", copy=True)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key if type(key) in (int, str) else str(key): plain(item, whole=whole) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, whole=whole) for item in value]
    return _plain_scalar(value)


def _plain_scalar(value: Any) -> Any:
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if isinstance(value, torch.dtype):
        return str(value)
    return None if value is None else f"<{type(value).__name__}>"
