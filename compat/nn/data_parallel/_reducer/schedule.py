"""The buckets of one set of trainable parameters, and the order in which all ranks send them."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from compat import _collectives
from compat.nn.data_parallel._reducer import sparse
from compat.nn.data_parallel._reducer.bucket import Bucket
from compat.nn.data_parallel._reducer.layout import Owner

_BYTES_IN_FLIGHT = 8 << 20  # of other ranks' gradients, besides the newest message


class Schedule:
    """Sends buckets in turn. In each pass, `add` parameters as their gradients become final, and then `finish`."""

    def __init__(self, buckets: list[Bucket], sparse_weights: list[tuple[torch.Tensor, Owner]], group: Any) -> None:
        self._buckets, self._sparse_weights, self._group = buckets, sparse_weights, group
        self._places: dict[int, tuple[Bucket, int]] = {}  # by the id of each parameter
        for bucket in buckets:
            for index, member in enumerate(bucket.members):
                self._places[id(member)] = bucket, index
        self._positions = {key: position for position, key in enumerate(self._places)}
        self._absent: list[int] = []  # the ids of the parameters that were sent without a gradient in this pass
        self._unsent = deque(buckets)
        self._foreign: deque[Bucket] = deque()  # sent, and holding memory that this rank can free once they arrive
        self._foreign_bytes = 0

    @property
    def depends_on_order(self) -> bool:
        """Whether the order matters. With one bucket for each owner, nearly all are full only when the pass ends."""
        return len(self._buckets) > len({bucket.owner for bucket in self._buckets})

    def add(self, key: int) -> None:
        """Take the gradient of the parameter with this id, and send the buckets whose turn has come."""
        if (place := self._places.get(key)) is None:
            return
        bucket, index = place
        bucket.add(index)
        while self._unsent and self._unsent[0].is_full:
            self._send(self._unsent.popleft())
        while self._foreign and self._foreign[0].has_arrived:
            self._free_oldest()

    def finish(self, added: set[int]) -> None:
        """Add all the other parameters, whether they have a gradient or not, and wait for the averages."""
        for bucket in list(self._unsent):
            for member in bucket.members:
                if id(member) not in added:
                    self.add(id(member))
        unused = self._find_unused() if self._buckets else set()
        while self._foreign:
            self._free_oldest()
        for bucket in self._buckets:
            if not bucket.frees_memory:
                bucket.finish(unused)
        if self._sparse_weights:
            sparse.average(self._sparse_weights, self._group)
        self._unsent = deque(self._buckets)

    def agree_on_order(self, arrivals: Sequence[int]) -> list[int]:
        """The order in which the first rank's buckets filled up, given the ids as they came. Every rank must ask."""
        times = {key: time for time, key in enumerate(arrivals)}
        full_at = []
        for bucket in self._buckets:
            full_at.append(max(times.get(id(member), len(times)) for member in bucket.members))
        device = self._buckets[0].message_device
        order = torch.tensor(sorted(range(len(full_at)), key=full_at.__getitem__), dtype=torch.int32, device=device)
        _collectives.broadcast([[order]], self._group)
        return order.tolist()

    def reorder(self, order: Sequence[int]) -> None:
        """Send the same buckets in another order. New ones would round otherwise than a resumed run's first step."""
        self._buckets = [self._buckets[index] for index in order]
        self._unsent = deque(self._buckets)

    def _find_unused(self) -> set[int]:
        """The ids of the parameters for which no rank had a gradient. Their `.grad` stays None, as in one process.

        Every rank sends a byte for each parameter. Only one that lacks a gradient has to wait for the device.
        """
        absent, self._absent = self._absent, []
        positions = [self._positions[key] for key in absent]
        is_used = torch.ones(len(self._positions), dtype=torch.uint8, device=self._buckets[0].message_device)
        if absent:
            is_used[positions] = 0
        dist.all_reduce(is_used, dist.ReduceOp.MAX, self._group)
        if not absent:
            return set()
        return {key for key, used in zip(absent, is_used[positions].tolist(), strict=True) if not used}

    def _send(self, bucket: Bucket) -> None:
        self._absent += map(id, bucket.absent)
        bucket.send()
        if bucket.frees_memory:
            while self._foreign_bytes > _BYTES_IN_FLIGHT:
                self._free_oldest()
            self._foreign.append(bucket)
            self._foreign_bytes += bucket.nbytes

    def _free_oldest(self) -> None:
        bucket = self._foreign.popleft()
        self._foreign_bytes -= bucket.nbytes
        bucket.finish()
