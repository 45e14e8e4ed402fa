"""Find a program's models and optimizers, although it hands over none."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from compat._torch.modules import never_compiled
from compat.testing._snapshots.held import has_values
from compat.testing._snapshots.kinds import is_a

_T = TypeVar("_T")


class Census(Generic[_T]):
    """The living instances of a class. Copies and unpickled ones count too."""

    def __init__(self, base: type[_T]) -> None:
        self._instances = weakref.WeakValueDictionary[int, Any]()
        self._numbers = itertools.count()
        for method in ("__init__", "__setstate__"):
            setattr(base, method, self._counting(getattr(base, method)))

    def _counting(self, method: Callable[..., None]) -> Callable[..., None]:
        count = never_compiled(lambda instance: self._instances.setdefault(next(self._numbers), instance))

        @functools.wraps(method)
        def counting(instance: _T, /, *args: Any, **kwargs: Any) -> None:
            method(instance, *args, **kwargs)
            count(instance)

        return counting

    def living(self) -> list[_T]:
        """The instances, oldest first. Garbage counts until it is collected."""
        return list({id(instance): instance for instance in self._instances.values()}.values())


def models_among(modules: list[nn.Module]) -> list[nn.Module]:
    """The outermost modules that have parameters, without their wrappers, and ordered by their oldest layers.

    One that only shares parameters with another, as a loss may, is left out.
    """
    children: set[int] = set()
    for module in modules:
        children.update(map(id, module.children()))
    roots = [module for module in modules if id(module) not in children]
    outermost = [_unwrapped(root) for root in roots if not _is_internal(root)]
    parameters = {id(model): _parameters_with_values(model) for model in outermost}
    models = []
    covered: set[torch.Tensor] = set()
    for model in sorted(outermost, key=lambda model: -len(parameters[id(model)])):
        if not parameters[id(model)] <= covered:
            models.append(model)
            covered |= parameters[id(model)]
    ages = {id(module): age for age, module in enumerate(modules)}

    def age_of_oldest_layer(model: nn.Module) -> int:
        return min(ages.get(id(module), len(ages)) for module in model.modules())

    return sorted(models, key=age_of_oldest_layer)


def _is_internal(module: nn.Module) -> bool:
    """Whether a module is one that the FSDP shim keeps for itself."""
    classes = type(module).__mro__
    maker = classes[2] if is_a(module, "FSDPModule") else classes[0]  # fully_shard puts two classes in front
    return maker.__module__.startswith("compat.nn.") and maker.__name__.startswith("_")


def _unwrapped(module: Any) -> nn.Module:
    while is_a(module, "DistributedDataParallel", "ShardedDataParallel", "DataParallel", "OptimizedModule"):
        module = next(module.children())
    return module


def _parameters_with_values(model: nn.Module) -> set[torch.Tensor]:
    return {parameter for parameter in model.parameters() if has_values(parameter)}
