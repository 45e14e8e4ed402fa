"""Wrapping submodules with one configuration, by hand or by a policy."""

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from compat._imports import mirror_fairscale

_Policy = Callable[..., bool]


@dataclass(frozen=True)
class _Configuration:
    """What `enable_wrap` was given. The defaults are those outside that context."""

    in_autowrap_context: bool = False
    wrapper_cls: Any = None
    auto_wrap_policy: _Policy | None = None
    move_module_cuda_half: bool = False
    kwargs: dict[str, Any] = field(default_factory=dict)


_active: contextvars.ContextVar[_Configuration | None] = contextvars.ContextVar("wrap_configuration", default=None)


def _configuration() -> _Configuration:
    return _active.get() or _Configuration()


class _ShowsConfiguration(type):
    """Makes this thread's configuration the attributes of a class, where fairscale kept it."""

    def __getattr__(cls, name: str) -> Any:
        if name not in _Configuration.__annotations__:
            raise AttributeError(f"type object {cls.__name__!r} has no attribute {name!r}")
        return getattr(_configuration(), name)

    def __setattr__(cls, name: str, value: Any) -> None:
        if name in _Configuration.__annotations__:
            _active.set(replace(_configuration(), **{name: value}))
        else:
            super().__setattr__(name, value)


class ConfigAutoWrap(metaclass=_ShowsConfiguration):
    """The context behind `enable_wrap`.

    The class attributes `in_autowrap_context`, `wrapper_cls`, `kwargs`, `auto_wrap_policy` and `move_module_cuda_half`
    describe the active one.
    """

    def __init__(self, auto_wrap_policy: _Policy | None = None, **kwargs: Any) -> None:
        self.auto_wrap_policy, self.kwargs = auto_wrap_policy, kwargs

    def __enter__(self) -> None:
        self.enable_autowrap_context(self.auto_wrap_policy, self.kwargs)

    def __exit__(self, *failure: object) -> None:
        self.disable_autowrap_context()

    @staticmethod
    def enable_autowrap_context(auto_wrap_policy: _Policy | None, kwargs: dict[str, Any]) -> None:
        if _configuration().in_autowrap_context:
            raise NotImplementedError("enable_wrap() cannot be nested. Give the inner arguments to wrap() instead.")
        if "wrapper_cls" not in kwargs:
            raise TypeError("enable_wrap() needs wrapper_cls, such as wrapper_cls=FullyShardedDataParallel")
        arguments = dict(kwargs)
        wrapper_cls, cuda_half = arguments.pop("wrapper_cls"), arguments.pop("move_module_cuda_half", False)
        policy = auto_wrap_policy or default_auto_wrap_policy
        _active.set(_Configuration(True, wrapper_cls, policy, cuda_half, arguments))

    @staticmethod
    def disable_autowrap_context() -> None:
        _active.set(None)

    @staticmethod
    def recursive_wrap(
        module: nn.Module, auto_wrap_policy: _Policy | None, module_is_root: bool = True, **kwargs: Any
    ) -> tuple[nn.Module, int]:
        """What `auto_wrap` returns, and how many of the module's elements are now inside wrappers."""
        configuration = _configuration()
        if isinstance(configuration.wrapper_cls, type):
            for name, child in module.named_modules():
                if isinstance(child, configuration.wrapper_cls):
                    raise AssertionError(f"auto_wrap() needs an unwrapped model, and {name or 'this one'} is wrapped")
        policy = auto_wrap_policy or configuration.auto_wrap_policy or default_auto_wrap_policy
        return _wrap_tree(module, _taking_root(policy), kwargs, is_root=module_is_root)


def default_auto_wrap_policy(
    module: nn.Module,
    recurse: bool,
    unwrapped_params: int,
    module_is_root: bool = False,
    min_num_params: int = 10**8,
    force_leaf_modules: Collection[type[nn.Module]] | None = None,
    exclude_wrap_modules: Collection[type[nn.Module]] | None = None,
    skip_params_check_for_root: bool = False,
) -> bool:
    """Wrap a module that has at least `min_num_params` elements outside its wrapped children.

    With `recurse`, the question is whether to look at the children. Modules of the types in `force_leaf_modules` are
    not looked into, and those in `exclude_wrap_modules` are not wrapped themselves.
    """
    defaults: Any = default_auto_wrap_policy
    is_large = unwrapped_params >= min_num_params
    if recurse:
        leaves = defaults.FORCE_LEAF_MODULES if force_leaf_modules is None else force_leaf_modules
        return is_large and not isinstance(module, tuple(leaves))
    excluded = defaults.EXCLUDE_WRAP_MODULES if exclude_wrap_modules is None else exclude_wrap_modules
    return (is_large or (module_is_root and skip_params_check_for_root)) and not isinstance(module, tuple(excluded))


vars(default_auto_wrap_policy).update(
    EXCLUDE_WRAP_MODULES={nn.ModuleList, nn.ModuleDict},  # they have no forward pass
    FORCE_LEAF_MODULES={nn.MultiheadAttention},  # it reads its child's weights without calling it
)


def config_auto_wrap_policy(
    module: nn.Module, recurse: bool, unwrapped_params: int, module_is_root: bool = False
) -> bool:
    """Wrap the modules that have a `wrapper_config` attribute."""
    return recurse or hasattr(module, "wrapper_config")


@contextlib.contextmanager
def enable_wrap(auto_wrap_policy: _Policy | None = None, **wrapper_kwargs: Any) -> Iterator[None]:
    """Make `wrap` and `auto_wrap` use the class `wrapper_cls`, with the other keywords as its arguments."""
    with ConfigAutoWrap(auto_wrap_policy, **wrapper_kwargs):
        yield


def wrap(module: nn.Module, **wrap_overrides: Any) -> nn.Module:
    """Wrap a module as `enable_wrap` says, or return it as it is outside that context.

    The keywords come first, then the module's `wrapper_config` dict, then the context's arguments.
    """
    configuration = _configuration()
    if not configuration.in_autowrap_context:
        return module
    arguments = {**configuration.kwargs, **getattr(module, "wrapper_config", {}), **wrap_overrides}
    if configuration.move_module_cuda_half:
        module = module.cuda().half()
    return configuration.wrapper_cls(module, **arguments)


def auto_wrap(module: nn.Module, auto_wrap_policy: _Policy | None = None, **kwargs: Any) -> nn.Module:
    """Wrap the submodules that the policy chooses, innermost first. Outside `enable_wrap` nothing is wrapped."""
    if not _configuration().in_autowrap_context:
        return module
    return ConfigAutoWrap.recursive_wrap(module, auto_wrap_policy, **kwargs)[0]


def _taking_root(policy: _Policy) -> _Policy:
    """Policies written for early releases of fairscale do not take `module_is_root`."""
    try:
        inspect.signature(policy).bind_partial(module_is_root=True)
    except TypeError:
        return lambda module_is_root, **question: policy(**question)
    return policy


def _wrap_tree(
    module: nn.Module, policy: _Policy, arguments: dict[str, Any], *, is_root: bool
) -> tuple[nn.Module, int]:
    """The module or its wrapper, and how many of its elements are now inside wrappers."""

    def ask(recurse: bool, elements: int) -> bool:
        return policy(module=module, recurse=recurse, unwrapped_params=elements, module_is_root=is_root)

    total = sum(parameter.numel() for parameter in module.parameters())
    if not ask(recurse=True, elements=total):
        return module, 0
    wrapped = 0
    for name, child in module.named_children():
        replacement, elements = _wrap_tree(child, policy, arguments, is_root=False)
        setattr(module, name, replacement)
        wrapped += elements
    if ask(recurse=False, elements=total - wrapped):
        return wrap(module, **arguments), total
    return module, wrapped


mirror_fairscale(__name__)
