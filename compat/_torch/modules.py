"""The tables and hooks inside `nn.Module`."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function under `torch.compiler.disable`, which here imports the compiler only at the first call."""
    return torch._disable_dynamo(function)


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """A module's table of parameters. Unlike `setattr`, it also takes tensors that are not leaves."""
    return module._parameters


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    """A module's table of buffers, for loops that run at every step."""
    return module._buffers


def is_batch_norm(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


# The children that torch.compile, torch's checkpoint_wrapper and FSDP1 put into names.
WRAPPER_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def own_modules(module: torch.nn.Module) -> dict[str, Any]:
    """A module's children. Unlike `named_children`, it lists one that has two names twice."""
    return module._modules


def all_modules(root: torch.nn.Module) -> list[torch.nn.Module]:
    """What `root.modules()` gives, without the names that it spells out on the way, and so faster."""
    modules: dict[torch.nn.Module, None] = {}
    waiting: list[Any] = [root]
    while waiting:
        module = waiting.pop()
        if module is not None and module not in modules:
            modules[module] = None
            waiting += reversed(list(module._modules.values()))
    return list(modules)


def own_state(module: torch.nn.Module) -> dict[str, Any]:
    """The parameters and buffers that torch puts into a state dict for a module, without its children."""
    buffers = (item for item in module._buffers.items() if item[0] not in module._non_persistent_buffers_set)
    return {name: tensor for name, tensor in (*module._parameters.items(), *buffers) if tensor is not None}


def state_dict_hook_tables(module: torch.nn.Module) -> list[dict[int, Any]]:
    """The hooks before and after `state_dict`, and before and after `load_state_dict`."""
    saving = [module._state_dict_pre_hooks, module._state_dict_hooks]
    return [*saving, module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks]


def state_dict_code(module: torch.nn.Module) -> list[Any]:
    """The methods and hooks that a `state_dict()` further up runs for this module."""
    before, after = state_dict_hook_tables(module)[:2]
    return [module.state_dict, module._save_to_state_dict, *before.values(), *after.values()]


def load_state_dict_code(module: torch.nn.Module) -> list[Any]:
    """The methods and hooks that a `load_state_dict()` further up runs for this module."""
    before, after = state_dict_hook_tables(module)[2:]
    return [module._load_from_state_dict, *before.values(), *after.values()]


def module_version(module: torch.nn.Module) -> int:
    return module._version


class ModuleOverrides(torch.nn.Module):
    """Lets a subclass take part in the casts, moves and loads that begin at a module above it."""

    def _converting(self) -> contextlib.AbstractContextManager[None]:
        """A context around a cast or a move of this module and all below it."""
        raise NotImplementedError

    def _before_loading(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Edit the keys on torch's way down, before this module and those below it are loaded."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        with self._converting():
            return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        self._before_loading(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
