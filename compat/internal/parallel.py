"""Process groups and chunks, for code that builds on FullyShardedDataParallel."""

import weakref
from collections.abc import Iterable
from enum import Enum
from typing import Any

import torch
import torch.distributed as dist

from compat._imports import mirror_fairscale

mirror_fairscale(__name__)

# Keyed by the default group, so that a job that is destroyed and initialised again gets new groups.
_groups: weakref.WeakKeyDictionary[Any, dict[tuple[str, tuple[int, ...]], Any]] = weakref.WeakKeyDictionary()


class ProcessGroupName(str, Enum):
    """What a cached group is for. FSDP takes either as `process_group_reduce_scatter`."""

    default = "default"
    reduce_scatter = "reduce_scatter"


def get_process_group_cached(
    name: str | Iterable[int] | None = ProcessGroupName.default, ranks: Iterable[int] | None = None
) -> Any:
    """The one group for a name and a set of ranks, by default all. Every rank of the job must ask for a new one.

    Early releases of fairscale took the ranks as the first argument, and that works too.
    """
    if not dist.is_initialized():
        raise RuntimeError("torch.distributed is not yet initialized. Call init_process_group() first.")
    if not isinstance(name, str):
        return get_process_group_cached(ranks=name)
    everyone = tuple(range(dist.get_world_size()))
    members = everyone if ranks is None else tuple(sorted(set(ranks)))
    if name == ProcessGroupName.default and members == everyone:
        return dist.group.WORLD  # which is also what FSDP uses when it is given no group
    known = _groups.setdefault(dist.group.WORLD, {})
    if (name, members) not in known:
        known[name, members] = dist.new_group(list(members))
    return known[name, members]


def validate_process_group(device: torch.device, process_group: Any) -> None:
    """Check that the group can reach all its ranks from this accelerator. Every rank of the group must call it."""
    if torch.device(device).type == "cpu" or not hasattr(process_group, "allgather"):
        return
    count = torch.ones(1, device=device)
    dist.all_reduce(count, group=process_group)
    if count.item() != process_group.size():
        raise AssertionError(
            f"{count.item():g} of the group's {process_group.size()} ranks answered on {device}. "
            "Select each rank's device with torch.cuda.set_device()."
        )


def enable_pytorch_sync_bn(module: torch.nn.Module) -> None:
    """Nothing is left to do: since torch 1.9, SyncBatchNorm works without DistributedDataParallel."""


def chunk_and_pad(tensor: torch.Tensor, num_chunks: int) -> list[torch.Tensor]:
    """The flattened tensor in `num_chunks` pieces of one size, with zeros at the end. Full pieces are views."""
    pieces = list(tensor.flatten().chunk(num_chunks))
    size = len(pieces[0])
    pieces += [tensor.new_empty(0)] * (num_chunks - len(pieces))
    return [piece if len(piece) == size else torch.nn.functional.pad(piece, (0, size - len(piece))) for piece in pieces]
