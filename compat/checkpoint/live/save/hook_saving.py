"""What a model's `state_dict()` would hold, without gathering it."""

from typing import Any, NamedTuple

import torch

from compat._torch.state_dicts import module_records
from compat.checkpoint.errors import UnsupportedError
from compat.checkpoint.layouts.names import EXTRA_STATE, leaf
from compat.checkpoint.live.view import hooks, pieces
from compat.checkpoint.live.view.deferred import Deferred
from compat.checkpoint.live.view.model import LiveModel, LiveTensor


class ModelState(NamedTuple):
    """A model's state dict, with a `LiveTensor` for each tensor. `others` is the modules' extra state."""

    tensors: dict[str, LiveTensor]  # by key
    others: dict[str, Any]
    versions: dict[str, Any]
    keys: dict[LiveTensor, str]  # the first key of each, which also names its optimizer state


def state_of(model: LiveModel, optimized: list[LiveTensor]) -> ModelState:
    """The state that a model saves, after its own hooks. The `optimized` tensors stay even if a hook drops them."""
    if not hooks.has_save_hooks(model):
        others = {name: module.get_extra_state() for name, module in model.stateful.items()}
        return ModelState(model.named, others, model.versions, {tensor: tensor.name for tensor in model.tensors})
    with hooks.as_plain(model) as stand_ins:
        state = model.modules[""].state_dict()
    whole = {_identity(tensor.holder, name): tensor for name, tensor in model.named.items() if name not in stand_ins}
    saved = ModelState({}, {}, dict(module_records(state) or model.versions), {})
    for key, value in state.items():
        if leaf(key) == EXTRA_STATE:
            saved.others[key] = value
            continue
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            cause = f"{key} is in the model's state dict, and is not a dense tensor"
            raise UnsupportedError(cause, advice="Make it one, or return it from get_extra_state().")
        tensor = model.named[value.label] if isinstance(value, Deferred) else whole.get(_identity(value, key))
        if tensor is None:
            is_parameter = key in model.named and model.named[key].is_parameter
            tensor = LiveTensor(value.detach(), *pieces.of_tensor(key, value), [key], is_parameter)
        saved.tensors[key] = tensor
        saved.keys.setdefault(tensor, key)
    # Readers find optimizer state through a weight of the same name and shape.
    for tensor in optimized:
        if tensor in saved.keys:
            continue
        saved.keys[tensor] = tensor.name
        if saved.tensors.setdefault(tensor.name, tensor).shape != tensor.shape:
            cause = f"the model's state dict gives {tensor.name} another shape than its optimizer state has"
            raise UnsupportedError(cause, advice="Pass no optimizer, and put its state_dict() into extra.")
    return saved


def _identity(tensor: torch.Tensor, name: str) -> object:
    """A key that is equal for two tensors on the same memory. An empty one has no memory, and goes by its name."""
    tensor = pieces.local_values(tensor)
    return tensor.data_ptr() or name, tensor.shape, tensor.stride(), tensor.dtype
