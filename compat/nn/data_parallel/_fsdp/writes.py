"""Noticing writes to either copy of a unit, which the other copy does not get.

A write to the shards leaves the gathered parameters stale, and a write to the gathered parameters is lost.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from compat._torch.tensors import write_count
from compat.checkpoint.errors import listing
from compat.checkpoint.layouts.names import unwrapped
from compat.nn._bits import as_bits
from compat.nn.data_parallel._fsdp.shards import Shard, Views


class ShardWatch:
    """Tells whether shards were written to since it was made. Only `keeps_values` shows a write through `.data`."""

    def __init__(self, shards: Sequence[Shard], *, keeps_values: bool) -> None:
        self.keeps_values = keeps_values
        self._parameters = [shard.parameter for shard in shards]
        self._counts = list(map(write_count, self._parameters))
        self._copies = [as_bits(parameter).clone() for parameter in self._parameters] if keeps_values else []

    def saw_write(self) -> bool:
        if self._counts != list(map(write_count, self._parameters)):
            return True
        return not all(map(torch.equal, map(as_bits, self._parameters), self._copies))


class WriteGuard:
    """Raises when a forward pass changes a gathered parameter.

    Counting writes is free, but misses those through `.data`, and takes a clamp that changes nothing for a change.
    Comparing values makes the host wait for the device. So they are compared in the first pass of training and of
    evaluation, and from then on only for a model that has been seen to write.
    """

    def __init__(self) -> None:
        self._compared_modes: set[bool] = set()
        self._model_writes = False

    @contextlib.contextmanager
    def watching(self, views: Views, *, is_training: bool) -> Iterator[None]:
        """A context around a forward pass, which raises at its end if one of these parameters was changed."""
        compares = self._model_writes or is_training not in self._compared_modes
        counts = {shard: write_count(parameters[0]) for shard, parameters in views.items()}  # a unit has one counter
        sums_before = _checksums(views) if compares else {}
        yield
        written = [shard.key for shard, parameters in views.items() if write_count(parameters[0]) != counts[shard]]
        self._model_writes |= bool(written)
        if compares:
            written = [name for name, checksum in _checksums(views).items() if checksum != sums_before[name]]
        if written:
            raise RuntimeError(
                f"{listing(written)}: changed in place during the forward pass, as Embedding(max_norm=) does. The pass "
                "runs on a gathered copy, so the change would be lost. Make it between steps, inside "
                "`with model.summon_full_params():`."
            )
        self._compared_modes.add(is_training)


def _checksums(views: Views) -> dict[str, int]:
    """The sum of each parameter's bits, which needs no memory and is not rounded."""
    sums = {}
    for shard, parameters in views.items():
        for slot, parameter in zip(shard.packing.owners, parameters, strict=True):
            bits = as_bits(parameter)
            sums[unwrapped(slot.name)] = int(bits.sum(dtype=bits.dtype))
    return sums
