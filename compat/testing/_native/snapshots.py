"""A copy of the state of a plain torch run, with whole tensors under the names that the unwrapped models have.

It is taken with torch alone, so a fault in `compat.checkpoint.load` cannot hide itself.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer

from compat._torch.modules import WRAPPER_CHILDREN
from compat.checkpoint.layouts.optimizer import settings
from compat.testing._parts import local_state, models_in, parameters_of
from compat.testing._snapshots import Snapshot, plain

_Place = tuple[str, str]  # a model, and a name in it


def take_whole_snapshot(parts: dict[str, Any], result: Any) -> Snapshot:
    """A snapshot of whole tensors, which all ranks take together.

    Its "ties" have, by model, the first name behind each name of a parameter. "trains" has each optimizer's models.
    """
    snapshot: Snapshot = {"weights": {}, "buffers": {}, "state": {}, "ties": {}, "trains": {}}
    snapshot["result"] = plain(result, whole=True)
    models = models_in(parts)
    places: dict[torch.Tensor, _Place] = {}
    for name, model in models.items():
        _reshard(model)
        snapshot["weights"][name], snapshot["buffers"][name] = _weights_and_buffers(model)
        first_names = {parameter: _plain_name(key, model) for key, parameter in model.named_parameters()}
        named = model.named_parameters(remove_duplicate=False)
        snapshot["ties"][name] = {_plain_name(key, model): first_names[parameter] for key, parameter in named}
        places = {parameter: (name, key) for parameter, key in first_names.items()} | places
    for name, part in parts.items():
        if isinstance(part, Optimizer):
            snapshot["state"][name] = _optimizer_state(part, places, len(models))
            snapshot["trains"][name] = list(dict.fromkeys(places[p][0] for p in parameters_of(part) if p in places))
        elif name not in models:
            snapshot["state"][name] = plain(local_state(part), whole=True)
    return snapshot


def state_key(model: str, name: str, model_count: int) -> str:
    """The key of a parameter in an optimizer's state."""
    return name if model_count == 1 else f"{model}.{name}"


def loose_key(number: int) -> str:
    """The key in an optimizer's state of one of the parameters that are in no model."""
    return f"params.{number}"


def _reshard(model: nn.Module) -> None:
    """Bring back the parameters that the optimizer knows, which a forward pass without a backward pass replaces."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def _plain_name(name: str, model: nn.Module) -> str:
    """A parameter's or buffer's name without the children that torch's wrappers put into it."""
    kept: list[str] = []
    owner: Any = model
    for part in name.split("."):
        is_replicated = part == "module" and isinstance(owner, nn.parallel.DistributedDataParallel)
        if not (is_replicated or part in WRAPPER_CHILDREN):
            kept.append(part)
        owner = getattr(owner, part, None)
    return ".".join(kept)


def _weights_and_buffers(model: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    state = {_plain_name(key, model): value for key, value in plain(model.state_dict(), whole=True).items()}
    buffer_names = {_plain_name(key, model) for key, _ in model.named_buffers(remove_duplicate=False)}
    weights = {name: value for name, value in state.items() if name not in buffer_names}
    return weights, {name: value for name, value in state.items() if name in buffer_names}


def _optimizer_state(optimizer: Any, places: dict[torch.Tensor, _Place], model_count: int) -> dict[str, Any]:
    is_partitioned = isinstance(optimizer, ZeroRedundancyOptimizer)
    held = optimizer.optim.state if is_partitioned else optimizer.state
    state: dict[str, Any] = {}
    loose: dict[int, Any] = {}
    for parameter in parameters_of(optimizer):
        if parameter in places:
            key = state_key(*places[parameter], model_count)
        else:
            key = loose_key(len(loose))
            loose[len(loose)] = plain(parameter, whole=True)
        if held.get(parameter):
            state[key] = plain(held[parameter], whole=True)
    if is_partitioned:
        shares: list[Any] = [None] * optimizer.world_size
        dist.all_gather_object(shares, state, group=optimizer.process_group)
        state = {key: entry for share in shares for key, entry in share.items()}
    groups = [plain(settings(group)) for group in optimizer.param_groups]
    return {"state": state, "param_groups": groups, "params": loose}
