"""The devices and dtypes in which a wrapper computes."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from compat._torch.modules import own_buffers, own_modules
from compat.nn.data_parallel._fsdp.base import WrapperBase
from compat.nn.data_parallel._fsdp.engine import outside_inference_mode
from compat.nn.data_parallel._fsdp.runtime import Settings


def settings_of(wrapper: WrapperBase) -> Settings:
    """A wrapper's settings. They are read before each pass, because frameworks assign its attributes."""
    dtypes = {shard.parameter.dtype for shard in wrapper._engine.shards}
    if len(dtypes) > 1 or (not wrapper.mixed_precision and dtypes - {wrapper.compute_dtype}):
        dtype_names = " and ".join(sorted(map(str, dtypes)))
        raise ValueError(
            f"the wrapper computes in {wrapper.compute_dtype}, and its parameters are {dtype_names}. Cast the model to "
            "one dtype, wrap the parts separately, or pass mixed_precision=True."
        )
    keeps_root = bool(wrapper._is_root and wrapper.disable_reshard_on_root)
    return Settings(
        groups=wrapper._groups,
        device=wrapper.compute_device,
        compute_dtype=wrapper.compute_dtype,
        reduce_dtype=torch.float32 if wrapper.fp32_reduce_scatter else wrapper.compute_dtype,
        offload=wrapper.move_params_to_cpu,
        reshard_after_forward=bool(wrapper.reshard_after_forward) and not keeps_root,
    )


def survey(root: WrapperBase) -> dict[Any, list[nn.Module]]:
    """Each wrapper from `root` down, with the modules that have buffers and that no inner wrapper holds."""
    holders_by_wrapper: dict[Any, list[nn.Module]] = {}

    def visit(module: nn.Module, holders: list[nn.Module]) -> None:
        if isinstance(module, WrapperBase):
            holders = holders_by_wrapper[module] = []
        if own_buffers(module):
            holders.append(module)
        for child in own_modules(module).values():
            if child is not None:
                visit(child, holders)

    visit(root, [])
    return holders_by_wrapper


def cast_buffers(wrapper: WrapperBase, holders: Iterable[nn.Module], device: torch.device) -> None:
    """Move the modules' buffers to the compute device, and cast them if the wrapper was given a dtype."""
    is_asked = wrapper.mixed_precision or wrapper._buffer_dtype or wrapper._compute_dtype
    for module in holders:
        for name, buffer in list(own_buffers(module).items()):
            if buffer is not None:
                cast = buffer.to(device, wrapper.buffer_dtype if is_asked and buffer.is_floating_point() else None)
                if cast is not buffer:
                    setattr(module, name, cast)


@contextlib.contextmanager
def full_precision_buffers(wrapper: WrapperBase, holders: Iterable[nn.Module]) -> Iterator[None]:
    """Let buffers match summoned parameters, so that the model can run."""
    if not wrapper.mixed_precision:
        yield
        return
    narrow = []
    for module in holders:
        for name, buffer in own_buffers(module).items():
            if buffer is not None and buffer.dtype in (torch.float16, torch.bfloat16):
                narrow.append((own_buffers(module), name, buffer.dtype))
    with outside_inference_mode():
        for table, name, _ in narrow:
            table[name] = table[name].float()
    try:
        yield
    finally:
        with outside_inference_mode():
            for table, name, dtype in narrow:
                if table[name] is not None:
                    table[name] = table[name].to(dtype)
