"""Turn OSS's arguments into parameter groups and one rank's optimizer."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

Group = dict[str, Any]

_ADDED_BY_LOADING = "differentiable"  # `load_state_dict` puts it into the defaults of any optimizer


def as_groups(params: Iterable[Any]) -> list[Group]:
    """Groups whose members are in lists. They stay the caller's dicts, which a scheduler may already be writing to."""
    if hasattr(params, "param_groups"):
        raise TypeError("OSS builds its optimizer, and wraps none. Pass `params=old.param_groups, optim=type(old)`.")
    if isinstance(params, torch.Tensor | set):
        raise TypeError(f"OSS needs an ordered collection of parameters or groups, not a {type(params).__name__}")
    items = list(params)
    groups = items if items and isinstance(items[0], dict) else [{"params": items}]
    for group in groups:
        if not isinstance(group, dict) or "params" not in group:
            raise TypeError("each parameter group must be a dict with the key 'params'")
        if isinstance(group["params"], set):
            raise TypeError("the parameters of a group must have the same order on every rank, and a set has none")
        group["params"] = [group["params"]] if torch.is_tensor(group["params"]) else list(group["params"])
    if not any(group["params"] for group in groups):
        raise ValueError("OSS got an empty parameter list")
    return groups


def share_of(group: Group, is_owned: list[bool]) -> Group:
    """The group with only some of its members."""
    share = dict(group)
    for key in group.keys() & {"params", "param_names"}:
        share[key] = [member for member, owned in zip(group[key], is_owned, strict=True) if owned]
    return share


def build_optimizer(factory: Callable[..., Optimizer], groups: list[Group], defaults: dict[str, Any]) -> Optimizer:
    """One rank's optimizer, or an error that says so if `factory` wraps optimizers and does not build them."""
    if not callable(factory):
        raise TypeError(
            f"`optim` must be a class or a function that builds an optimizer, not a {type(factory).__name__}"
        )
    try:
        optimizer = _build_with_accepted_settings(factory, groups, defaults)
        len(optimizer.param_groups)  # some wrappers touch their optimizer only now
        return optimizer
    except Exception as error:
        took_groups_for_optimizer = isinstance(error, AttributeError) and error.obj is groups
        if not (took_groups_for_optimizer or _asks_for_optimizer(factory)):
            raise
        name = getattr(factory, "__name__", type(factory).__name__)
        raise TypeError(
            f"{name} wraps an optimizer, and OSS calls `optim` with parameters. Pass a function that builds both, such "
            f"as `optim=lambda params, **settings: {name}(torch.optim.SGD(params, **settings))`. If a framework "
            "rebuilds your optimizer as an OSS, give it this OSS instead."
        ) from error


def _asks_for_optimizer(factory: Callable[..., Optimizer]) -> bool:
    try:
        first = next(iter(inspect.signature(factory).parameters), "")
    except (TypeError, ValueError):  # it has no signature
        return False
    return first == "opt" or first.endswith(("optim", "optimizer"))


def _build_with_accepted_settings(
    factory: Callable[..., Optimizer], groups: list[Group], defaults: dict[str, Any]
) -> Optimizer:
    """Call the factory. Frameworks pass on `defaults`, which can hold settings that a constructor makes but rejects."""
    accepted, rejected = dict(defaults), {}
    while True:
        try:
            optimizer = factory(groups, **accepted)
            break
        except TypeError as error:
            # A signature would not tell what becomes of **kwargs.
            name = next((name for name in accepted if f"unexpected keyword argument {name!r}" in str(error)), None)
            if name is None:
                raise
            del accepted[name]
            rejected[name] = error
    for name, rejection in rejected.items():
        if name not in optimizer.defaults and name != _ADDED_BY_LOADING:
            raise rejection
    return optimizer
