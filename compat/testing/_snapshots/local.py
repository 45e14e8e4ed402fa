"""Take a snapshot of a run on fairscale or the shims: each rank's state as it holds it, without communicating."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from compat.checkpoint.layouts.names import unwrapped
from compat.checkpoint.layouts.optimizer import settings
from compat.testing._snapshots import kinds
from compat.testing._snapshots.format import Snapshot
from compat.testing._snapshots.held import held_tensors
from compat.testing._snapshots.layouts import FlatUnit, flat_units
from compat.testing._snapshots.members import FlatSlices, ParameterPlace, loose_gradients, members_of
from compat.testing._snapshots.plain import plain, plain_result
from compat.testing._snapshots.step_log import StepLog


def take_local_snapshot(
    parts: dict[str, Any], result: Any, log: StepLog, averaged: set[torch.Tensor], *, use_state_dicts: bool
) -> Snapshot:
    """The snapshot of this rank. With `use_state_dicts`, models are seen as they are saved, with their hooks."""
    snapshot: Snapshot = {"weights": {}, "buffers": {}, "state": {}, "owners": {}, "members": {}, "peers": {}}
    snapshot.update(result=plain_result(result), losses=list(log.losses), gradients={})
    places: dict[torch.Tensor, ParameterPlace] = {}
    for name, model in kinds.models_in(parts).items():
        units = list(flat_units(model))
        snapshot["gradients"][name] = _gradients(model, units, log)
        # The state dict of a FlattenParamsWrapper has whole parameters, unless FSDP shards it.
        pieces = {unit.key: unit.pieces() for unit in units if unit.fsdp is not None or not use_state_dicts}
        for wrapped_name, parameter in model.named_parameters():
            places.setdefault(
                parameter, ParameterPlace(name, unwrapped(wrapped_name), pieces.get(unwrapped(wrapped_name)))
            )
        tensors = kinds.local_state(model) if use_state_dicts else held_tensors(model)
        snapshot["weights"][name], snapshot["buffers"][name] = _weights_and_buffers(model, plain(tensors), pieces)
    for name, part in parts.items():
        if isinstance(part, torch.optim.Optimizer):
            snapshot["state"][name], snapshot["owners"][name] = _optimizer_state(part, places)
            snapshot["members"][name] = members_of(part, places, log, averaged)
            snapshot["gradients"][name] = plain(loose_gradients(part, places, log))
        elif not isinstance(part, nn.Module):
            snapshot["state"][name] = plain(kinds.local_state(part))
        if kinds.is_a(part, "OSS"):
            snapshot["peers"][name] = dist.get_process_group_ranks(part.group)
    return snapshot


def _weights_and_buffers(
    model: nn.Module, tensors: dict[str, Any], pieces: dict[str, FlatSlices]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A model's tensors, parted into weights and buffers. A flat shard becomes its parameters' pieces."""
    buffer_names = {unwrapped(key) for key, _ in model.named_buffers(remove_duplicate=False)}
    weights, buffers = {}, {}
    for key, value in tensors.items():
        name = unwrapped(key)
        if name in buffer_names:
            buffers[name] = value
        elif name in pieces:
            weights.update({member: value[piece] for member, piece in _on_this_rank(pieces[name]).items()})
        else:
            weights[name] = value
    return weights, buffers


def _gradients(model: nn.Module, units: list[FlatUnit], log: StepLog) -> dict[str, torch.Tensor]:
    """The gradients of the last step, by the names that the weights have in the snapshot."""
    gradients = plain(log.gradients_of((unwrapped(key), parameter) for key, parameter in model.named_parameters()))
    for unit in units:
        if (flat := gradients.pop(unit.key, None)) is not None:
            gradients.update({member: flat[piece] for member, piece in _on_this_rank(unit.pieces()).items()})
    return gradients


def _on_this_rank(pieces: FlatSlices) -> FlatSlices:
    return {name: piece for name, piece in pieces.items() if piece.start < piece.stop}


def _optimizer_state(
    optimizer: Any, places: dict[torch.Tensor, ParameterPlace]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The state that this rank holds, and the model and the parameter behind each of its keys."""
    held = kinds.held_state(optimizer)
    state: dict[str, Any] = {}
    owners: dict[str, Any] = {}
    loose: dict[int, Any] = {}
    for position, parameter in enumerate(kinds.parameters_of(optimizer)):
        if parameter not in places:
            loose[position] = plain(parameter)
        model, name, pieces = places.get(parameter, (None, str(position), None))
        entry = plain(held.get(parameter))
        if not entry:
            continue
        shares: dict[str, Any] = {name: None} if pieces is None else _on_this_rank(pieces)
        for member, piece in shares.items():
            key = f"{member} ({position})" if member in state else member  # two models may share names
            state[key] = {field: _cut(value, piece, parameter) for field, value in entry.items()}
            owners[key] = [model, member]
    groups = [plain(settings(group)) for group in optimizer.param_groups]
    return {"state": state, "param_groups": groups, "params": loose}, owners


def _cut(value: Any, piece: slice | None, shard: torch.Tensor) -> Any:
    """One parameter's piece of a value of a flat shard's state. A count belongs to all of them."""
    return value[piece] if piece is not None and torch.is_tensor(value) and value.shape == shard.shape else value
