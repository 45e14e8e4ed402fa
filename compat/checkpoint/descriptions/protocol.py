"""How a shim describes itself, so that `compat.checkpoint` can load and save it without importing it.

A shim has the methods of whichever protocols apply. None of them communicates, and none covers the modules inside.
The functions here ask a module's class, because wrappers forward unknown attributes to the module inside them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

import torch
import torch.distributed as dist
from torch import nn

from compat.checkpoint.layouts.fsdp import Unit, shard_size
from compat.checkpoint.layouts.names import unwrapped
from compat.checkpoint.layouts.splits import Split


@dataclass(frozen=True)
class LiveShard:
    """One rank's part of a unit. Elementwise optimizer state of `parameter` has the same layout."""

    parameter: nn.Parameter  # 1-D and padded with zeros; with one rank, an unflattened parameter keeps its shape
    unit: Unit  # under the plain model's names
    ties: tuple[tuple[str, str], ...]  # a member's name, and another name of the same parameter
    rank: int
    world_size: int
    shard_group: dist.ProcessGroup | None  # None for a stand-in group, which cannot communicate
    replicate_group: dist.ProcessGroup | None  # with hybrid sharding: the ranks that hold this same part
    expert: bool  # other ranks of the model hold other values under the same names

    @property
    def span(self) -> tuple[int, int]:
        """Start and stop of this rank's elements in the whole unit, without padding."""
        size = shard_size(self.unit.numel, self.world_size)
        return min(self.rank * size, self.unit.numel), min((self.rank + 1) * size, self.unit.numel)

    @property
    def values(self) -> torch.Tensor:
        """The elements of `span`. Writing to them changes the parameter."""
        start, stop = self.span
        return self.parameter.detach().view(-1)[: stop - start]


class ShardedModule(Protocol):
    """A wrapper that owns shards."""

    def _live_shards(self, path: str) -> list[LiveShard]:
        """The wrapper's own shards, given its path in the plain model."""

    def _reshard(self) -> None:
        """Drop gathered copies of the parameters, so that the next forward pass sees what is written to the shards."""


class ReplicatedModule(Protocol):
    """A wrapper that keeps a copy of its child `module` on every rank of a group."""

    def _replica_group(self) -> dist.ProcessGroup:
        """The ranks that hold the copies."""


class ExpertModule(Protocol):
    """A layer whose experts are spread over the ranks of a group, as `layouts.experts` describes."""

    def _expert_group(self) -> dist.ProcessGroup:
        """The ranks that have all experts between them."""


class LiveSplit(NamedTuple):
    """This rank's place in the tensor-parallel split of one parameter."""

    split: Split
    group: dist.ProcessGroup
    rank: int
    size: int

    def ranges(self, whole_length: int) -> list[range]:
        """The indices along the split dim that this rank holds, in the order in which it holds them."""
        return self.split.ranges(whole_length, self.rank, self.size)


class SplitLayer(Protocol):
    """A tensor-parallel layer."""

    def _parameter_splits(self) -> dict[str, LiveSplit]:
        """The splits, by the names of the layer's own parameters. One that is left out is whole on every rank."""


class WrappingOptimizer(Protocol):
    """A wrapper of an optimizer, with state that all ranks share and that has one value for each parameter group."""

    def _wrapped_optimizer(self) -> torch.optim.Optimizer:
        """The optimizer that holds the parameters' state."""

    def _wrapper_state(self) -> dict[str, Any]:
        """The wrapper's own state, by the keys that it has in the state dict's `state`."""

    def _load_wrapper_state(self, state: dict[str, Any]) -> None:
        """Take such state, with tensors for arrays. What it lacks starts afresh."""


def as_wrapper(optimizer: object) -> WrappingOptimizer | None:
    return cast(WrappingOptimizer, optimizer) if hasattr(type(optimizer), "_wrapped_optimizer") else None


def is_sharded(module: nn.Module) -> bool:
    return hasattr(type(module), "_live_shards")


def shards_of(module: nn.Module, path: str) -> list[LiveShard]:
    """The shards that a module itself owns. `path` is its path in the plain model."""
    return cast(ShardedModule, module)._live_shards(path) if is_sharded(module) else []


def live_shards(model: nn.Module) -> list[LiveShard]:
    """Every shard of a model, once. Parameters that are outside all wrappers are not listed."""
    return [shard for path, module in model.named_modules() for shard in shards_of(module, unwrapped(path))]


def reshard(model: nn.Module) -> None:
    """Drop every wrapper's gathered parameters. Call this before writing to a model's shards."""
    for module in filter(is_sharded, model.modules()):
        cast(ShardedModule, module)._reshard()


def replica_group_of(module: nn.Module) -> dist.ProcessGroup | None:
    return cast(ReplicatedModule, module)._replica_group() if hasattr(type(module), "_replica_group") else None


def expert_group_of(module: nn.Module) -> dist.ProcessGroup | None:
    return cast(ExpertModule, module)._expert_group() if hasattr(type(module), "_expert_group") else None


def splits_of(module: nn.Module) -> dict[str, LiveSplit]:
    """The split parameters of this module itself, and not of its children."""
    return cast(SplitLayer, module)._parameter_splits() if hasattr(type(module), "_parameter_splits") else {}


def marked_split(parameter: torch.Tensor | None) -> Split | None:
    """The split that Megatron's marks on a parameter state."""
    if not getattr(parameter, "tensor_model_parallel", False):
        return None
    return Split(getattr(parameter, "partition_dim", -1), getattr(parameter, "partition_stride", 1))


def keep_marks(module: nn.Module, name: str, parameter: torch.Tensor) -> None:
    """For a wrapper that replaces a module's parameter, which would lose its marks."""
    if (split := marked_split(parameter)) is not None:
        vars(module).setdefault("_marked_splits", {})[name] = tuple(split)


def kept_marks(module: nn.Module) -> dict[str, Split]:
    return {name: Split(*marks) for name, marks in vars(module).get("_marked_splits", {}).items()}
