"""The fate of every constructor argument.

The tables cover every release of fairscale. A constructor that lacks some of its table's arguments, because they were
dropped before 0.4.13, is decorated with `takes_older_arguments`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from compat._tables import fsdp_arguments, model_parallel_arguments, pipe_moe_adascale_arguments
from compat._tables.fates import Table, mapped, no_effect, refused

_Function = TypeVar("_Function", bound=Callable[..., Any])

_BUILT_ITS_OPTIMIZER = refused(
    "In fairscale 0.0.3 the wrapper built the optimizer. Build an OSS, and pass it as `sharded_optimizer`."
)

_SCALER = {
    "init_scale": mapped("The scale to start from."),
    "growth_factor": mapped("Multiplies the scale after `growth_interval` steps without overflow."),
    "backoff_factor": mapped("Multiplies the scale after an overflow."),
    "growth_interval": mapped("The number of steps between increases."),
    "enabled": mapped("Also honoured without CUDA, where fairscale turned the scaler off."),
}

ARGUMENTS: Table = {
    "OSS": {
        "params": mapped("Parameters or groups. Each parameter goes to the rank that fairscale gives it."),
        "optim": mapped("An optimizer class, or a function that builds an optimizer."),
        "group": mapped("ZeroRedundancyOptimizer's `process_group`."),
        "broadcast_buffer_size": no_effect("fairscale ignores it too."),
        "broadcast_fp16": mapped("Updated parameters travel as float16, and every rank keeps the rounded values."),
        "force_broadcast_object": no_effect("State travels as tensors, so there is no pickled broadcast to choose."),
    },
    "ShardedDataParallel": {
        "module": mapped("The model, which stays available as `.module`."),
        "sharded_optimizer": mapped("One OSS or a list. The gradients of their parameters are averaged."),
        "process_group": mapped("The ranks over which gradients are averaged."),
        "broadcast_buffers": mapped("Each forward pass outside `no_sync` starts from the first rank's buffers."),
        "sync_models_at_startup": mapped("Every rank starts from the first rank's parameters and buffers."),
        "reduce_buffer_size": mapped(
            "With `shard_gradients`, each owner's smallest gradients travel in one bucket of at most this many "
            "elements, and the others alone. Otherwise buckets have 25 MiB."
        ),
        "auto_refresh_trainable": no_effect("Freezing and unfreezing are always noticed."),
        "reduce_fp16": mapped(
            "Gradients travel as float16. As in fairscale, it is turned off with a warning "
            "unless `reduce_buffer_size=0`."
        ),
        "warn_on_trainable_params_changed": mapped("Logs a warning when parameters were frozen or unfrozen."),
        "find_unused_parameters": no_effect("Lightning can pass it. Unused parameters are always allowed."),
        "shard_gradients": mapped(
            "Not in fairscale, which always does it. A rank keeps only the gradients that it owns. "
            "Without it, `COMPAT_SHARD_GRADIENTS` decides."
        ),
        "optimizer": _BUILT_ITS_OPTIMIZER,
        "optimizer_params": _BUILT_ITS_OPTIMIZER,
        "world_size": no_effect("From fairscale 0.0.3. It is the size of `process_group`."),
        "buffer_size": no_effect("From fairscale 0.0.3. See `reduce_buffer_size`."),
    },
    "GradScaler": _SCALER,
    "ShardedGradScaler": {**_SCALER, "process_group": mapped("The ranks that skip a step together.")},
    **fsdp_arguments.ARGUMENTS,
    **model_parallel_arguments.ARGUMENTS,
    **pipe_moe_adascale_arguments.ARGUMENTS,
}


def refusal(owner: str, name: str, value: object) -> str | None:
    """Why `owner` does not take this value, or None if it does."""
    argument = ARGUMENTS[owner].get(name)
    if argument is None or not argument.refuses(value):
        return None
    return f"{owner} does not support {name}={value!r}. {argument.note}"


def check_arguments(owner: str, /, **given: object) -> None:
    """Raise a ValueError for a refused value, and a TypeError for a name that is not in the table."""
    for name, value in given.items():
        if name not in ARGUMENTS[owner]:
            raise TypeError(f"{owner}() got an unexpected keyword argument {name!r}")
        if reason := refusal(owner, name, value):
            raise ValueError(reason)


def takes_older_arguments(owner: str) -> Callable[[_Function], _Function]:
    """Let a function meet the arguments of older releases with their fate: it ignores them, or refuses them."""

    def decorate(function: _Function) -> _Function:
        parameters = inspect.signature(function).parameters
        places = sum(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in parameters.values())
        older_names = [name for name in ARGUMENTS[owner] if name not in parameters]

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            older = dict(zip(older_names, args[places:], strict=False))
            args = (*args[:places], *args[places + len(older) :])
            older.update({name: kwargs.pop(name) for name in list(kwargs) if name not in parameters})
            check_arguments(owner, **older)
            return function(*args, **kwargs)

        return cast(_Function, call)

    return decorate
