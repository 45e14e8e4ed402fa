"""Let unmodified fairscale FSDP (0.3.0 to 0.4.13) train on CPU ranks over gloo.

fairscale orders its work with CUDA streams and relies on NCCL's habits. These stand-ins leave its
arithmetic and its files unchanged. Call `install()` in each rank before the first wrapper is built,
and only in processes that run real fairscale: it patches torch.
"""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

_SUM = dist.ReduceOp.SUM


class _IdleStream:
    """A stand-in for a CUDA stream. On the CPU there is nothing to wait for."""

    def wait_stream(self, other: object) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def __eq__(self, other: object) -> bool:
        return True  # fairscale asserts which stream is current


class _Overlay:
    """A module with some of its names replaced, for one importer only."""

    def __init__(self, base: object, **names: object) -> None:
        self.__dict__.update(names, _base=base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)


def install() -> None:
    """Put the stand-ins in place, for the rest of this process."""
    from fairscale.nn.data_parallel import fully_sharded_data_parallel as fsdp

    real_all_gather, real_cpu = dist.all_gather, torch.Tensor.cpu

    def reduce_scatter(
        output: torch.Tensor, inputs: Sequence[torch.Tensor], op: Any = _SUM, group: Any = None, async_op: bool = False
    ) -> None:
        whole = torch.stack([tensor.reshape(-1) for tensor in inputs]).float()
        dist.all_reduce(whole, op=op, group=group)
        output.copy_(whole[dist.get_rank(group)].view_as(output))

    def reduce_scatter_base(
        output: torch.Tensor, flat: torch.Tensor, op: Any = _SUM, group: Any = None, async_op: bool = False
    ) -> None:
        reduce_scatter(output, flat.reshape(-1).chunk(dist.get_world_size(group)), op, group)

    def all_gather(outputs: list[torch.Tensor], tensor: torch.Tensor, group: Any = None, async_op: bool = False) -> Any:
        # NCCL compares element counts and gloo shapes; fairscale gathers 0-dim state into 1-D slots.
        return real_all_gather(outputs, tensor.reshape(outputs[0].shape), group=group, async_op=async_op)

    def all_gather_base(output: torch.Tensor, shard: torch.Tensor, group: Any = None, async_op: bool = False) -> None:
        all_gather(list(output.chunk(dist.get_world_size(group))), shard, group)

    def cpu(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        # The optimizer gather reuses one buffer and counts on .cpu() to copy, as it does from a GPU.
        result = real_cpu(self, *args, **kwargs)
        return result.clone() if sys._getframe(1).f_globals is vars(fsdp) else result

    cuda = _Overlay(
        torch.cuda,
        is_available=lambda: True,
        Stream=_IdleStream,
        current_stream=_IdleStream,
        stream=lambda _: contextlib.nullcontext(),
        synchronize=lambda: None,
    )
    fsdp.torch = _Overlay(torch, cuda=cuda, device=lambda *args: torch.device("cpu"))
    for owner, name, stand_in in (
        (torch.Tensor, "record_stream", lambda self, stream: None),
        (torch.Tensor, "cuda", lambda self, *args, **kwargs: self),
        (torch.Tensor, "pin_memory", lambda self, *args, **kwargs: self),
        (torch.Tensor, "cpu", cpu),
        (dist, "reduce_scatter", reduce_scatter),
        (dist, "_reduce_scatter_base", reduce_scatter_base),
        (dist, "all_gather", all_gather),
        (dist, "_all_gather_base", all_gather_base),
    ):
        setattr(owner, name, stand_in)
