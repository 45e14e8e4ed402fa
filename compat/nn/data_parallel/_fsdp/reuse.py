"""When gathered parameters may serve another forward pass: in evaluation, and between micro-batches."""

import collections
from collections.abc import Sequence

import torch
import torch.distributed as dist

from compat._collectives import combined
from compat.nn.data_parallel._fsdp.groups import Groups

_backward_passes: collections.Counter[str] = collections.Counter()  # for each set of ranks


def note_backward(groups: Groups) -> None:
    _backward_passes[str(groups.grid)] += 1


class Evaluation:
    """Passes that never communicate, so that ranks can run different numbers of them."""

    def __init__(self, shards: Sequence[torch.Tensor], groups: Groups) -> None:
        self._copies, self._ranks = _ShardCopies(shards), str(groups.grid)
        self._passes = _backward_passes[self._ranks]

    def may_continue(self) -> bool:
        """Whether nothing has changed. Any training counts, as a moving average may alter only some ranks' shards."""
        return self._passes == _backward_passes[self._ranks] and self._copies.are_current()


class Accumulation:
    """Micro-batches under `no_sync`, for the wrappers of one shard group that stay gathered.

    A rank sees only writes to its own shard. So the ranks confer when one has seen a write, and at the latest in the
    next pass that communicates anyway. Either way it is each rank's next collective.
    """

    def __init__(self, shards: Sequence[torch.Tensor], groups: Groups, device: torch.device) -> None:
        self._copies, self._groups, self._device = _ShardCopies(shards), groups, device
        self._passes = 0

    def may_continue(self, is_still_gathered: bool, *, must_confer: bool) -> bool:
        self._passes += 1
        has_changed = not (is_still_gathered and self._copies.are_current())
        if self._groups.size == 1 or not (has_changed or must_confer):
            return not has_changed
        own = torch.tensor([has_changed, self._passes, -self._passes], device=self._device)
        any_changed, latest, minus_earliest = combined(own, self._groups.connected(), dist.ReduceOp.MAX).tolist()
        if any_changed and latest != -minus_earliest:
            raise RuntimeError(
                "between two passes under no_sync(), only some ranks' shards were changed, and the other ranks went on "
                "with the old weights. Make such a change inside `with model.summon_full_params():`."
            )
        return not any_changed


class _ShardCopies:
    """The shards as they were gathered. Only a copy shows a write through `.data`."""

    def __init__(self, shards: Sequence[torch.Tensor]) -> None:
        self._shards = shards
        self._copies = [_bytes(shard).clone() for shard in shards]

    def are_current(self) -> bool:
        return all(map(torch.equal, map(_bytes, self._shards), self._copies))


def _bytes(shard: torch.Tensor) -> torch.Tensor:
    return shard.detach().reshape(-1).view(torch.uint8)  # NaN equals itself
