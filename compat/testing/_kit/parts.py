"""Find the parts in what a user's `build` returned: the models, the optimizers, and all else that has state."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from compat.testing._snapshots.kinds import models_in, optimizers_in, parameters_of

_DEEPEST = 8  # a logger or a data loader can lead to any number of objects
_KINDS = {
    "model": nn.Module,
    "optimizer": Optimizer,
    "scheduler": torch.optim.lr_scheduler.LRScheduler,
    "scaler": torch.amp.GradScaler,
}


def find_parts(built: Any, builder: str) -> dict[str, Any]:
    """The parts of what `builder` returned, each under its key or attribute, or else its kind: `model`, `model_2`."""
    candidates = list(_walk(built, "", set()))
    submodules: set[int] = set()
    for _, part in candidates:
        if isinstance(part, nn.Module):
            submodules.update(id(module) for module in part.modules() if module is not part)
    parts, counts = {}, Counter[str]()
    for path, part in candidates:
        if id(part) not in submodules:
            name = path or _kind_of(part)
            counts[name] += 1
            parts[name if counts[name] == 1 else f"{name}_{counts[name]}"] = part
    if not models_in(parts) or not optimizers_in(parts):
        raise ValueError(f"`{builder}` must return at least one model and one optimizer: `return model, optimizer`.")
    return parts


def modules_in(parts: dict[str, Any]) -> Iterator[nn.Module]:
    """All modules of all models."""
    for model in models_in(parts).values():
        yield from model.modules()


def loose_parameters(parts: dict[str, Any]) -> list[torch.Tensor]:
    """The parameters that only an optimizer holds, such as a temperature or a master copy."""
    in_models: set[torch.Tensor] = set()
    for model in models_in(parts).values():
        in_models.update(model.parameters())
    loose = []
    for optimizer in optimizers_in(parts).values():
        loose += [parameter for parameter in parameters_of(optimizer) if parameter not in in_models]
    return loose


def _kind_of(part: Any) -> str:
    return next((kind for kind, base in _KINDS.items() if isinstance(part, base)), type(part).__name__)


def _walk(value: Any, path: str, seen: set[int], depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each thing with state that a value holds, behind the path of keys and attributes that leads to it."""
    if isinstance(value, type | ModuleType) or id(value) in seen or depth > _DEEPEST:
        return
    seen.add(id(value))
    if isinstance(value, torch.Generator) or (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
        yield path, value
    else:
        for key, item in _items(value):
            yield from _walk(item, ".".join(filter(None, (path, key))), seen, depth + 1)


def _items(value: Any) -> list[tuple[str, Any]]:
    """What a container or an object holds, each behind its key. An item of a plain tuple or list has an empty one."""
    if isinstance(value, Mapping):
        return [(str(key), item) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return list(zip(getattr(value, "_fields", [""] * len(value)), value, strict=True))
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return list(getattr(value, "__dict__", {}).items())
