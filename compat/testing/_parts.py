"""The things with state in what a user's `build` returned, and how each is saved and loaded."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

_DEEPEST = 8  # a logger or a data loader can lead to any number of objects
_KINDS = {
    "model": nn.Module,
    "optimizer": Optimizer,
    "scheduler": torch.optim.lr_scheduler.LRScheduler,
    "scaler": torch.amp.GradScaler,
}


def find_parts(built: Any, builder: str = "build") -> dict[str, Any]:
    """The parts of what `builder` returned, each under its key or attribute, or else its kind: `model`, `model_2`."""
    found = list(_walk(built, "", set()))
    models = [part for _, part in found if isinstance(part, nn.Module)]
    inner = {id(module) for model in models for module in model.modules() if module is not model}
    parts, counts = {}, Counter[str]()
    for name, part in found:
        if id(part) not in inner:
            name = name or next((kind for kind, cls in _KINDS.items() if isinstance(part, cls)), type(part).__name__)
            counts[name] += 1
            parts[name if counts[name] == 1 else f"{name}_{counts[name]}"] = part
    if not models or not optimizers_in(parts):
        raise ValueError(f"`{builder}` must return at least one model and one optimizer: `return model, optimizer`.")
    return parts


def models_in(parts: dict[str, Any]) -> dict[str, nn.Module]:
    return {name: part for name, part in parts.items() if isinstance(part, nn.Module)}


def optimizers_in(parts: dict[str, Any]) -> dict[str, Optimizer]:
    return {name: part for name, part in parts.items() if isinstance(part, Optimizer)}


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _walk(value: Any, name: str, seen: set[int], depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(value, type | ModuleType) or id(value) in seen or depth > _DEEPEST:
        return
    seen.add(id(value))
    if isinstance(value, torch.Generator) or (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
        yield name, value
    else:
        for key, member in _members(value):
            yield from _walk(member, ".".join(filter(None, (name, key))), seen, depth + 1)


def _members(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(str(key), member) for key, member in value.items()]
    if isinstance(value, list | tuple):
        return list(zip(getattr(value, "_fields", [""] * len(value)), value, strict=True))
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return list(getattr(value, "__dict__", {}).items())


def require_built_from(library: str, parts: dict[str, Any]) -> None:
    """Refuse a `build` that imports one library for itself, which would compare that library with itself."""
    other = "compat" if library == "fairscale" else "fairscale"
    if cls := class_from(other, parts):
        raise ValueError(
            f"`build` was given {library}, and used {other}'s {cls.__name__}. "
            "Take each class from its argument, as in `library.optim.OSS`."
        )


def class_from(package: str, parts: dict[str, Any]) -> type | None:
    """The first class of `package` that a part, or a module inside one, is an instance of."""
    members = [*parts.values(), *(module for model in models_in(parts).values() for module in model.modules())]
    classes = (cls for member in members for cls in type(member).__mro__)
    return next((cls for cls in classes if f"{cls.__module__}.".startswith(f"{package}.")), None)


def is_fsdp(part: Any) -> bool:
    return hasattr(type(part), "local_state_dict")  # of the class, because wrappers pass attributes on


def is_sharded_optimizer(part: Any) -> bool:
    return isinstance(part, Optimizer) and hasattr(type(part), "consolidate_state_dict")


def local_state(part: Any) -> Any:
    """The state of a part as this rank holds it, which for FSDP is its shards."""
    if isinstance(part, torch.Generator):
        return part.get_state()
    return part.local_state_dict() if is_fsdp(part) else part.state_dict()


def save_parts(parts: dict[str, Any], folder: Path) -> None:
    saved = {name: _consolidated(p) if is_sharded_optimizer(p) else local_state(p) for name, p in parts.items()}
    loose = [parameter.detach() for parameter in outside_models(parts)]
    metadata = {name: part.local_metadata_dict() for name, part in parts.items() if is_fsdp(part)}
    torch.save({"parts": saved, "outside_models": loose, "metadata": metadata}, _file_of(dist.get_rank(), folder))


def outside_models(parts: dict[str, Any]) -> list[torch.Tensor]:
    """The parameters that only an optimizer holds, such as a temperature or a master copy."""
    inside = {parameter for model in models_in(parts).values() for parameter in model.parameters()}
    trained = [parameter for optimizer in optimizers_in(parts).values() for parameter in parameters_of(optimizer)]
    return [parameter for parameter in trained if parameter not in inside]


def _consolidated(optimizer: Any) -> Any:
    for recipient in range(optimizer.world_size):
        optimizer.consolidate_state_dict(recipient)
        if recipient == optimizer.rank:
            state = optimizer.state_dict()  # now, because fairscale forgets it at the next consolidation
    return state


def load_parts(parts: dict[str, Any], folder: Path) -> None:
    content = saved_by(dist.get_rank(), folder)
    for parameter, value in zip(outside_models(parts), content["outside_models"], strict=True):
        parameter.detach().copy_(value)
    for name, part in parts.items():
        set_local_state(part, content["parts"][name])


def set_local_state(part: Any, state: Any) -> None:
    if isinstance(part, torch.Generator):
        part.set_state(state)
    elif is_fsdp(part):
        part.load_local_state_dict(state)
    else:
        part.load_state_dict(state)


def saved_by(rank: int, folder: Path) -> dict[str, Any]:
    """The content of the file that `save_parts` wrote on a rank. Early recordings have no "metadata" in it."""
    # A scheduler's state may hold any object. The file is from this test, or from its own recording.
    return torch.load(_file_of(rank, folder), map_location="cpu", weights_only=False)


def _file_of(rank: int, folder: Path) -> Path:
    return folder / f"rank{rank}.pt"
