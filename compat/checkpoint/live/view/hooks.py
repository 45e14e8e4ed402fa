"""A model's own code for state dicts: whether it has any, and the plain model that such code expects to find."""

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from compat._torch.dtensor import dtensor_layout
from compat._torch.modules import (
    load_state_dict_code,
    module_version,
    own_buffers,
    own_modules,
    own_parameters,
    state_dict_code,
    state_dict_hook_tables,
)
from compat.checkpoint.errors import CheckpointError, UnsupportedError
from compat.checkpoint.layouts.names import leaf, parent
from compat.checkpoint.live.view import pieces
from compat.checkpoint.live.view.deferred import Deferred, realize
from compat.checkpoint.live.view.model import LiveModel, LiveTensor

_OF_WRAPPERS = ("torch.distributed.", "compat.")  # `load` and `save` do the work of these themselves
_NOT_THE_MODELS = (*_OF_WRAPPERS, "torch.nn.modules.")
_ABSENT = object()


def has_save_hooks(model: LiveModel) -> bool:
    """Whether `state_dict()` would call any code of the user's."""
    return any(_has_users_code(state_dict_code(module)) for module in model.modules.values())


def has_load_hooks(model: LiveModel) -> bool:
    """Whether `load_state_dict()` would call any code of the user's."""
    if _is_the_users(model.modules[""].load_state_dict):
        return True
    return any(_has_users_code(load_state_dict_code(module)) for module in model.modules.values())


def may_upgrade_old_state(module: nn.Module) -> bool:
    """Whether a module has changed its version, and has code of its own that can tell from it what to convert."""
    return module_version(module) > 1 and _has_users_code(load_state_dict_code(module))


def notices(model: LiveModel) -> list[str]:
    """A notice for each wrapper with hooks. Those expect its names and its shards, which no checkpoint has."""
    lines = []
    for wrapper in model.wrappers:
        if any(_has_users_code(table.values()) for table in state_dict_hook_tables(wrapper)):
            kind = type(wrapper).__name__
            lines.append(f"The state dict hooks of the {kind} did not run. Register them on the module inside.")
    return lines


def _has_users_code(functions: Iterable[Any]) -> bool:
    return any(map(_is_the_users, functions))


def _is_the_users(code: Any) -> bool:
    return not _home(code).startswith(_NOT_THE_MODELS)


def _home(code: Any) -> str:
    """The name of the module that defines a hook or a method."""
    code = getattr(code, "hook", code)  # torch wraps some hooks
    return _home(code.func) if isinstance(code, functools.partial) else getattr(code, "__module__", None) or ""


@contextlib.contextmanager
def as_plain(model: LiveModel, *, rehearsing: bool = False) -> Iterator[dict[str, Deferred]]:
    """Take the wrappers out for a while, and put a deferred tensor wherever this rank has only a part. Yields those.

    In a rehearsal every tensor is deferred, and what is done to the modules' attributes is undone.
    """
    modules = list({id(module): module for module in model.modules.values()}.values())
    with contextlib.ExitStack() as undo:
        for module in modules:
            if rehearsing:
                _shield(module, undo)
            _remove_traces_of_wrappers(model, module, undo)
        for path, module in model.modules.items():
            if path:
                _put(own_modules(model.modules[parent(path)]), leaf(path), module, undo)
        stand_ins = _put_stand_ins(model, rehearsing, undo)
        try:
            yield stand_ins
        except CheckpointError:
            raise
        except Exception as error:
            cause = f"the model's own code for state dicts raised {type(error).__name__}: {error}"
            raise UnsupportedError(cause, advice="Change that hook or method, or remove it for this call.") from error
    if not rehearsing:
        realize([vars(module) for module in modules])  # what the hooks kept


def _remove_traces_of_wrappers(model: LiveModel, module: nn.Module, undo: contextlib.ExitStack) -> None:
    for key, holder in list((parameters := own_parameters(module)).items()):
        if any(tensor.is_flattened for tensor in model.held_by(holder)):
            _put(parameters, key, None, undo)
    for table in state_dict_hook_tables(module):
        for number in [number for number, hook in table.items() if _home(hook).startswith(_OF_WRAPPERS)]:
            _put(table, number, _do_nothing, undo)


def _put_stand_ins(model: LiveModel, for_all: bool, undo: contextlib.ExitStack) -> dict[str, Deferred]:
    stand_ins: dict[str, Deferred] = {}
    for tensor in model.tensors:
        if for_all or not _is_all_here(tensor):
            stand_ins |= dict.fromkeys(tensor.names, _stand_in(tensor))
    for name, stand_in in stand_ins.items():
        _put(vars(model.modules[parent(name)]), leaf(name), _ABSENT, undo)  # a view of a flat parameter
        _put(table_of(model, name), leaf(name), stand_in, undo)
    return stand_ins


def table_of(model: LiveModel, name: str) -> dict[str, Any]:
    """The dict of its module in which a tensor is registered: that of the parameters, or of the buffers."""
    module = model.modules[parent(name)]
    return own_parameters(module) if model.named[name].is_parameter else own_buffers(module)


def _is_all_here(tensor: LiveTensor) -> bool:
    is_wrapped = tensor.is_flattened or tensor.is_hidden or dtensor_layout(tensor.holder) is not None
    return not is_wrapped and tensor.split is None


def _stand_in(tensor: LiveTensor) -> Deferred:
    """A deferred tensor with the whole shape. Computing with it is refused unless this rank has all its values."""
    local = pieces.local_values(tensor.holder)

    def refuse() -> NoReturn:
        raise UnsupportedError(
            f"the model's own code for state dicts computes with {tensor.name}, of which a rank holds only a part",
            advice="Change that hook or method, or remove it for this call.",
        )

    current: Any = local.clone if _is_all_here(tensor) else refuse
    stand_in = Deferred.make(tensor.name, tensor.shape, local.dtype, local.device, current)
    if tensor.is_parameter:
        stand_in.pass_for_parameter(tensor.holder.requires_grad)
    return stand_in


def _shield(module: nn.Module, undo: contextlib.ExitStack) -> None:
    """Give a module copies of its attributes until `undo` closes, so that a rehearsal changes nothing."""
    attributes = vars(module)
    before = dict(attributes)
    undo.callback(attributes.update, before)
    undo.callback(attributes.clear)
    attributes.update({key: copy.copy(value) for key, value in before.items() if isinstance(value, dict | list | set)})
    attributes["set_extra_state"] = _do_nothing
    tables: Iterable[dict[str, Any]] = (attributes, own_buffers(module))
    for table in tables:
        for key, value in table.items():
            if type(value) is torch.Tensor:
                table[key] = Deferred.make(key, value.shape, value.dtype, value.device, value.detach().clone)


def _put(table: dict[Any, Any], key: Any, value: Any, undo: contextlib.ExitStack) -> None:
    """Set an entry, or with `_ABSENT` remove it, until `undo` closes."""

    def assign(value: Any) -> None:
        if value is _ABSENT:
            table.pop(key, None)
        else:
            table[key] = value

    if (before := table[key] if key in table else _ABSENT) is not value:  # noqa: SIM401  TorchScript's has no `get`
        undo.callback(assign, before)
        assign(value)


def _do_nothing(*args: Any) -> None:
    return None
