"""Real fairscale as the reference: let it run here, and keep it away from its own faults.

All but `require_fairscale` belongs inside a rank, because it patches fairscale and torch for good.
"""

import functools
import importlib
import inspect
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from compat._torch.state_dicts import make_growth_count_a_tensor
from compat.testing import fairscale_on_cpu

_WITHOUT_FAIRSCALE = "or pass `record=` with a file that was recorded on fairscale"
_install_stand_ins_once = functools.cache(fairscale_on_cpu.install)


def require_fairscale() -> ModuleType:
    """The real fairscale, as it is."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of what torch has deprecated since
        try:
            fairscale = importlib.import_module("fairscale")
        except ImportError as error:
            raise ImportError(f"There is nothing to compare with. Install fairscale, {_WITHOUT_FAIRSCALE}.") from error
        if hasattr(fairscale, "_IS_ALIAS"):
            raise RuntimeError(
                "`import fairscale` gives compat here, so compat would be compared with itself. "
                f"Run the test without compat.run, {_WITHOUT_FAIRSCALE}."
            )
        for name in ("optim.grad_scaler", "nn.model_parallel"):  # compat loads these on first use
            importlib.import_module(f"fairscale.{name}")
    return fairscale


def prepared_fairscale() -> ModuleType:
    """fairscale with its corrections, and without its warnings."""
    warnings.simplefilter("ignore")
    return corrected_fairscale()


@functools.cache
def corrected_fairscale() -> ModuleType:
    """fairscale without the faults that the guide lists for a proof, and able to run on CPU ranks."""
    fairscale = require_fairscale()
    fsdp = fairscale.nn.FullyShardedDataParallel
    _around(fsdp, "__init__", _looking_at_the_backend)
    _around(fairscale.nn.ShardedDataParallel, "__init__", _without_buckets)
    _around(fsdp, "gather_full_optim_state_dict", _sparing_the_optimizer)
    _around(fsdp, "forward", _gathering_after_no_grad)
    _around(fairscale.optim.OSS, "add_param_group", _refusing_to_move_parameters)
    for layer in (fairscale.nn.model_parallel.ColumnParallelLinear, fairscale.nn.model_parallel.RowParallelLinear):
        _around(layer, "__init__", _noting_the_stride)
    _stand_in_for_cuda_if_needed()
    if not torch.cuda.is_available():
        _scale_on_cpu(fairscale.optim.grad_scaler)
    return fairscale


def _around(owner: type, name: str, replacement: Callable[..., Any]) -> None:
    """Replace a method by a function that gets the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, method)


def _stand_in_for_cuda_if_needed() -> None:
    backend = dist.get_backend() if dist.is_initialized() else ""
    if not torch.cuda.is_available() or ("gloo" in backend and "nccl" not in backend):
        _install_stand_ins_once()


def _looking_at_the_backend(construct: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Build FSDP. A program under `prove` imports fairscale before it chooses its backend."""
    _stand_in_for_cuda_if_needed()
    construct(*args, **kwargs)


def _without_buckets(construct: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Build ShardedDataParallel without buckets, which train wrongly under `zero_grad(set_to_none=True)`."""
    call = inspect.signature(construct).bind(*args, **kwargs)
    call.apply_defaults()
    if call.arguments["reduce_buffer_size"] > 0:
        call.arguments.update(reduce_buffer_size=0, reduce_fp16=False)  # buckets would have turned that off
    construct(*call.args, **call.kwargs)


def _sparing_the_optimizer(gather: Callable[..., Any], model: Any, optim: Any, **options: Any) -> Any:
    """Gather the state and restore the optimizer, whose `step` would be a float on which the next step raises."""
    before = {parameter: dict(entry) for parameter, entry in optim.state.items()}
    gathered = gather(model, optim, **options)
    optim.state.update(before)
    return gathered


def _gathering_after_no_grad(forward: Callable[..., Any], wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Gather again after a `no_grad` pass. fairscale keeps what that gathered, and misses writes to the shards."""
    if getattr(wrapper, "_ran_without_grad", False) and wrapper.training_state.name == "IDLE":
        wrapper.has_full_params = False
    wrapper._ran_without_grad = not torch.is_grad_enabled()
    return forward(wrapper, *args, **kwargs)


def _refusing_to_move_parameters(add: Callable[..., None], optimizer: Any, param_group: dict[str, Any]) -> None:
    """Add a group to OSS, and raise if that has moved parameters to other ranks, which loses their state."""
    add(optimizer, param_group)
    if hasattr(optimizer, "optim"):
        assigned = optimizer.partition_parameters()[optimizer.rank]
        if _parameters_in(assigned) != _parameters_in(optimizer.optim.param_groups):
            raise RuntimeError(
                "fairscale is no reference for this run: after a change of requires_grad, its add_param_group hands "
                "parameters to other ranks and loses their state. Give OSS all groups when you build it."
            )


def _parameters_in(groups: list[dict[str, Any]]) -> set[torch.Tensor]:
    return set().union(*(group["params"] for group in groups))


def _noting_the_stride(construct: Callable[..., None], layer: Any, /, *args: Any, **kwargs: Any) -> None:
    """Build a model-parallel layer and keep its stride, which fairscale forgets and joining its parts needs."""
    construct(layer, *args, **kwargs)
    layer._noted_stride = inspect.signature(construct).bind(layer, *args, **kwargs).arguments.get("stride", 1)


def _scale_on_cpu(scalers: Any) -> None:
    """Keep fairscale's scalers on. Without CUDA they turn themselves off, and compat's do not."""

    def construct(original: Callable[..., None], scaler: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(scaler, scalers.GradScaler | scalers.ShardedGradScaler):
            torch.amp.GradScaler.__init__(scaler, "cpu", *args, **kwargs)
        else:
            original(scaler, *args, **kwargs)

    def update(original: Callable[..., None], scaler: Any, overflows: torch.Tensor) -> None:
        # Unlike the code for GPUs, this misses an overflow on several ranks, and leaves a count that cannot be saved.
        original(scaler, overflows.clamp(max=1))
        make_growth_count_a_tensor(scaler)

    scalers.amp_definitely_not_available = lambda: False
    _around(scalers.TorchGradScaler, "__init__", construct)
    _around(scalers.ShardedGradScaler, "_amp_update_scale_cpu_", update)
