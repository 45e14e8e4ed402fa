"""Build the model that `--model` names, and describe it as a `PlainModel`."""

import contextlib
import importlib
import os
import runpy
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from compat.checkpoint.contents.checkpoint import Findings
from compat.checkpoint.descriptions.plain_model import ModelParameter, PlainModel
from compat.checkpoint.errors import CheckpointError, MismatchError, MissingError
from compat.checkpoint.layouts.optimizer import settings
from compat.checkpoint.options import option


def plain_model(given: Any, findings: Findings) -> PlainModel | None:
    """Describe what the user gave as `model`: a module, a (module, optimizer), a callable, or a callable's name."""
    if given is None or isinstance(given, PlainModel):
        return given
    import torch

    if isinstance(given, torch.nn.Module | tuple | list):
        return _describe(given)
    # The user's code may print, and `--json` promises one object on stdout.
    with contextlib.redirect_stdout(sys.stderr), _importing_from(given):
        return _describe(_build(_resolve(given) if isinstance(given, str) else given, findings))


@contextlib.contextmanager
def _importing_from(spec: object) -> Iterator[None]:
    """Let the model's code import its neighbours, and leave no `__pycache__` beside a source."""
    place = spec.rpartition(":")[0] if isinstance(spec, str) else ""
    path, writes_bytecode = sys.path[:], sys.dont_write_bytecode
    sys.path[:0] = [str(Path(place).absolute().parent), os.getcwd()] if place.endswith(".py") else [os.getcwd()]
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.path[:], sys.dont_write_bytecode = path, writes_bytecode


def _resolve(spec: str) -> Callable[[], Any]:
    """Import the callable that `FILE.py:NAME` or `MODULE:NAME` names."""
    import torch

    place, _, name = spec.rpartition(":")
    if not place or not name:
        raise MissingError(f"{option('model')} {spec} names no callable", advice=_how_to_name_a_model())
    if place.endswith(".py") and not os.path.isfile(place):
        raise MissingError("does not exist", file=place, advice=_how_to_name_a_model())
    try:
        scope = runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
    except (Exception, SystemExit) as error:
        raise _failure("cannot be imported", error, place) from error
    first, *rest = name.split(".")
    target = scope.get(first)
    for attribute in rest:
        target = getattr(target, attribute, None)
    if isinstance(target, torch.nn.Module):
        return lambda: target
    if not callable(target):
        raise MissingError(f"has no callable named {name}", file=place, advice=_how_to_name_a_model())
    return target


def _build(factory: Callable[[], Any], findings: Findings) -> Any:
    """Call the factory on the meta device, where a model costs no memory, and on the CPU if that fails."""
    import torch

    with torch.random.fork_rng(devices=[]):
        with contextlib.suppress(Exception, SystemExit), torch.device("meta"):
            return factory()
        try:
            built = factory()
        except (Exception, SystemExit) as error:
            raise _failure(f"{option('model')} failed", error, None) from error
    findings.notice("The model cannot be built on the meta device, so it was built on the CPU and took memory.")
    return built


def _failure(what: str, error: BaseException, file: str | None) -> CheckpointError:
    return CheckpointError(
        f"{what}: {type(error).__name__}: {str(error)[:300]}", file=file, advice=_how_to_name_a_model()
    )


def _describe(built: Any) -> PlainModel:
    import torch

    module, optimizer = built if isinstance(built, tuple | list) and len(built) == 2 else (built, None)
    if not isinstance(module, torch.nn.Module) or not (optimizer is None or hasattr(optimizer, "param_groups")):
        raise MismatchError(f"{option('model')} gave a {type(built).__name__}", advice=_how_to_name_a_model())
    owners: dict[int, str] = {}
    parameters = {
        name: ModelParameter(tuple(parameter.shape), parameter.requires_grad, owners.setdefault(id(parameter), name))
        for name, parameter in module.named_parameters(remove_duplicate=False)
    }
    state = module.state_dict()
    buffers = {
        name: tuple(tensor.shape)
        for name, tensor in state.items()
        if name not in parameters and torch.is_tensor(tensor)
    }
    if optimizer is None:
        return PlainModel(parameters, buffers, list(state))
    if any(id(parameter) not in owners for group in optimizer.param_groups for parameter in group["params"]):
        advice = "Return one module that holds all of them, or the model alone."
        raise MismatchError(f"the optimizer from {option('model')} has parameters that its model lacks", advice=advice)
    groups = [[owners[id(parameter)] for parameter in group["params"]] for group in optimizer.param_groups]
    return PlainModel(parameters, buffers, list(state), groups, [settings(group) for group in optimizer.param_groups])


def _how_to_name_a_model() -> str:
    return (
        f"Pass {option('model', 'FILE.py:NAME')} or MODULE:NAME, where NAME() returns the plain model or (model, "
        f"optimizer)."
    )
