"""Take a snapshot of a run on plain torch: whole tensors, under the names that the unwrapped models have.

It is taken with torch alone, so a fault in `compat.checkpoint.load` cannot hide itself.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from compat._torch.modules import WRAPPER_CHILDREN
from compat.checkpoint.layouts.optimizer import settings
from compat.testing._snapshots import kinds
from compat.testing._snapshots.format import OptimizerMember, Snapshot, state_key
from compat.testing._snapshots.held import held_tensors
from compat.testing._snapshots.members import ParameterPlace, loose_gradients, members_of
from compat.testing._snapshots.plain import plain, plain_result
from compat.testing._snapshots.step_log import StepLog


def take_whole_snapshot(
    parts: dict[str, Any], result: Any, log: StepLog, averaged: set[torch.Tensor], *, use_state_dicts: bool
) -> Snapshot:
    """The snapshot of this rank, which all ranks take together. The models must have been through `reshard`."""
    snapshot: Snapshot = {"weights": {}, "buffers": {}, "state": {}, "ties": {}, "trains": {}, "members": {}}
    snapshot.update(result=plain_result(result, whole=True), losses=list(log.losses), gradients={})
    models = kinds.models_in(parts)
    places: dict[torch.Tensor, ParameterPlace] = {}
    for name, model in models.items():
        tensors = plain(model.state_dict() if use_state_dicts else held_tensors(model), whole=True)
        snapshot["weights"][name], snapshot["buffers"][name] = _weights_and_buffers(model, tensors)
        first_names = {parameter: _plain_name(key, model) for key, parameter in model.named_parameters()}
        named = model.named_parameters(remove_duplicate=False)
        snapshot["ties"][name] = {_plain_name(key, model): first_names[parameter] for key, parameter in named}
        gradients = log.gradients_of((first_name, parameter) for parameter, first_name in first_names.items())
        snapshot["gradients"][name] = plain(gradients, whole=True)
        for parameter, first_name in first_names.items():
            places.setdefault(parameter, ParameterPlace(name, first_name))
    for name, part in parts.items():
        if isinstance(part, torch.optim.Optimizer):
            members = snapshot["members"][name] = members_of(part, places, log, averaged)
            snapshot["state"][name] = _optimizer_state(part, members, len(models))
            snapshot["gradients"][name] = plain(loose_gradients(part, places, log), whole=True)
            snapshot["trains"][name] = list(dict.fromkeys(member["model"] for member in members if member["model"]))
        elif name not in models:
            snapshot["state"][name] = plain(kinds.local_state(part), whole=True)
    return snapshot


def reshard(modules: Iterable[nn.Module]) -> None:
    """Bring back the parameters that the optimizer knows, which a forward pass without a backward pass replaces."""
    for module in modules:
        if isinstance(module, FSDPModule):
            module.reshard()


def _plain_name(name: str, model: nn.Module) -> str:
    """A parameter's or buffer's name without the children that torch's wrappers put into it."""
    kept: list[str] = []
    owner: Any = model
    for child in name.split("."):
        is_replicated = child == "module" and isinstance(owner, nn.parallel.DistributedDataParallel)
        if not (is_replicated or child in WRAPPER_CHILDREN):
            kept.append(child)
        owner = getattr(owner, child, None)
    return ".".join(kept)


def _weights_and_buffers(model: nn.Module, tensors: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    buffer_names = {_plain_name(key, model) for key, _ in model.named_buffers(remove_duplicate=False)}
    weights, buffers = {}, {}
    for key, value in tensors.items():
        name = _plain_name(key, model)
        if name in buffer_names:
            buffers[name] = value
        else:
            weights[name] = value
    return weights, buffers


def _optimizer_state(optimizer: Any, members: list[OptimizerMember], model_count: int) -> dict[str, Any]:
    """An optimizer's whole state by parameter. A sharded one's is gathered from its ranks."""
    held = kinds.held_state(optimizer)
    state: dict[str, Any] = {}
    loose: dict[int, Any] = {}
    for parameter, member in zip(kinds.parameters_of(optimizer), members, strict=True):
        if member["model"] is None:
            loose[len(loose)] = plain(parameter, whole=True)
        if held.get(parameter):
            state[state_key(member["model"], member["name"], model_count)] = plain(held[parameter], whole=True)
    if kinds.is_sharded_optimizer(optimizer):
        shares: list[Any] = [None] * optimizer.world_size
        dist.all_gather_object(shares, state, group=optimizer.process_group)
        for share in shares:
            state.update(share)
    groups = [plain(settings(group)) for group in optimizer.param_groups]
    return {"state": state, "param_groups": groups, "params": loose}
