"""The ranks that share a wrapper's parameters, and the collectives that the shim runs itself."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from compat._collectives import broadcast, gather_objects, message_device
from compat._torch.distributed import group_by_name


class Groups:
    """A shard group and, with hybrid sharding, a replicate group. Nothing here uses any other group."""

    def __init__(self, process_group: Any) -> None:
        if process_group is None:
            if not dist.is_initialized():
                raise RuntimeError(
                    "FullyShardedDataParallel needs a process group. "
                    "Call torch.distributed.init_process_group() first, or pass process_group."
                )
            process_group = dist.group.WORLD
        is_hybrid = isinstance(process_group, tuple | list)
        if is_hybrid and len(process_group) != 2:
            raise ValueError("process_group must be one group, or the pair (shard_group, replicate_group)")
        self.given = process_group[0] if is_hybrid else process_group
        self.shard = _real_group(self.given)
        self.replicate = _real_group(process_group[1]) if is_hybrid else None
        self.rank: int = self.given.rank()
        self.size: int = self.given.size()
        self.replicas = 1 if self.replicate is None else self.replicate.size()
        self.reduce_scatter = self.shard
        self.grid = None if self.shard is None else [dist.get_process_group_ranks(self.shard)]  # a row per replica
        if is_hybrid:
            self.grid = self._exchange_grid()

    @property
    def is_alone(self) -> bool:
        """Whether this rank is the only one, and so never communicates."""
        return self.size * self.replicas == 1

    @property
    def is_first(self) -> bool:
        """Whether this is the first rank of the first shard group."""
        return self.rank == 0 and (self.replicate is None or self.replicate.rank() == 0)

    def reduce_over(self, given: Any) -> None:
        """Use a second group of the same ranks for gradients, so that they overlap with gathering."""
        if isinstance(given, bool):
            raise TypeError(
                "process_group_reduce_scatter must be a group. The third argument was reshard_after_forward only up "
                "to fairscale 0.4.4: pass it, and all after it, by name."
            )
        group = None if given is None or given in ("default", "reduce_scatter") else _real_group(given)
        if group is None or self.shard is None or self.size == 1:
            self.reduce_scatter = self.shard
        elif dist.get_process_group_ranks(group) == dist.get_process_group_ranks(self.shard):
            self.reduce_scatter = group
        else:
            warnings.warn("process_group_reduce_scatter has other ranks than process_group: not used", stacklevel=4)

    def mesh(self, device: torch.device) -> DeviceMesh:
        """The groups as the device mesh that `fully_shard` takes."""
        if self.replicate is None:
            return DeviceMesh.from_group(self.connected(), device.type)
        groups = [self.replicate, self.connected()]
        return DeviceMesh.from_group(groups, device.type, self.grid, mesh_dim_names=("replicate", "shard"))

    def all_gather(self, shard: torch.Tensor) -> torch.Tensor:
        """All ranks' shards end to end, on the device of `shard`."""
        group = self.connected()
        sent = shard.detach().to(message_device(group, shard.device))
        whole = sent.new_empty(self.size, sent.numel())
        dist.all_gather(list(whole), sent, group=group)
        return whole.view(-1).to(shard.device)

    def gather_on_first(self, shard: torch.Tensor) -> torch.Tensor | None:
        """A copy on the CPU of all ranks' tensors as rows, for the first rank of the shard group."""
        if self.size == 1:
            return shard.detach().reshape(1, -1).to("cpu", copy=True)
        group = self.connected()
        sent = shard.detach().reshape(-1).to(message_device(group, shard.device))
        rows = sent.new_empty(self.size, sent.numel()) if self.rank == 0 else None
        dist.gather(sent, None if rows is None else list(rows), group=group, group_dst=0)
        return None if rows is None else rows.cpu()

    def all_gather_object(self, value: Any) -> list[Any]:
        return [value] if self.size == 1 else gather_objects(value, self.connected())

    def copy_from_first_rank(self, tensors: Iterable[torch.Tensor]) -> None:
        """Overwrite tensors with those of the shard group's first rank."""
        if self.size > 1:
            broadcast([tensors], self.connected())

    def copy_from_first_replica(self, tensors: Iterable[torch.Tensor]) -> None:
        if self.replicate is not None:
            broadcast([tensors], self.replicate)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Groups":
        return self

    def __getstate__(self) -> dict[str, Any]:
        """The state without the groups, which cannot be pickled. A wrapper gets new ones through `process_group`."""
        return {**vars(self), "given": None, "shard": None, "replicate": None, "reduce_scatter": None}

    def connected(self) -> dist.ProcessGroup:
        """The shard group, if it can communicate."""
        if self.shard is None:
            raise RuntimeError(
                f"this wrapper's parameters are spread over {self.size * self.replicas} ranks, but it has no group "
                "that can communicate. Assign a real process group to its process_group attribute."
            )
        return self.shard

    def _exchange_grid(self) -> list[list[int]]:
        """The global ranks of all shard groups, a row for each. Every rank of both groups must call this."""
        if self.shard is None or self.replicate is None:
            raise TypeError("hybrid sharding needs two real process groups")
        column = dist.get_process_group_ranks(self.replicate)
        # After both exchanges every rank knows every group, so all ranks reach the same verdict.
        rows = gather_objects(gather_objects((dist.get_rank(), column), self.shard), self.replicate)
        grid = []
        for row in rows:
            grid.append([rank for rank, _ in row])
        if not self._is_grid(grid, rows):
            raise ValueError(
                f"the shard groups {grid} and their replicate groups do not form a grid. "
                "Each replicate group must hold the rank at the same position of every shard group."
            )
        return grid

    def _is_grid(self, grid: list[list[int]], rows: list[list[tuple[int, list[int]]]]) -> bool:
        """Whether the rows are equally long and share no rank, and each rank's replicate group is its column."""
        if any(len(row) != self.size for row in grid) or len(set().union(*grid)) != self.size * self.replicas:
            return False
        columns = list(map(list, zip(*grid, strict=True)))
        for row in rows:
            replicate_groups = [column for _, column in row]
            if replicate_groups != columns:
                return False
        return True


def _real_group(group: Any) -> dist.ProcessGroup | None:
    """The torch group itself, the one behind a proxy, or None for a stand-in such as DummyProcessGroup."""
    if isinstance(group, dist.ProcessGroup):
        return group
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not a member of the process group that it gave to FullyShardedDataParallel")
    if not (hasattr(group, "rank") and hasattr(group, "size")):
        raise TypeError(f"expected a process group, got {type(group).__name__}")
    name = getattr(group, "group_name", None)
    return group_by_name(name) if isinstance(name, str) else None


class GroupOfOne:
    """A stand-in for a group of one rank. That never communicates, and every rank would have to help create it."""

    def rank(self) -> int:
        return 0

    def size(self) -> int:
        return 1
