"""Move many tensors between ranks in few messages. Ranks are numbered within the group."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from compat._torch.tensors import copy_from_flat, flatten

_ALONE_BYTES = 1 << 20  # from this size on, a message of its own costs less than a copy
_PARCEL_BYTES = 16 << 20
_BYTES_IN_FLIGHT = 256 << 20  # bounds the memory of the copies that wait to arrive


def message_device(group: Any) -> torch.device:
    """The CPU if the group can send from it, and otherwise this rank's accelerator."""
    device_types = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if "cpu" in device_types:
        return torch.device("cpu")
    return torch.device(device_types[0], torch.accelerator.current_device_index())


def sending_from(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Make `device` the current accelerator. Scripts for OSS often move the model there and never select it."""
    return contextlib.nullcontext() if device.type == "cpu" else torch.accelerator.device_index(device.index)


def gather_objects(item: Any, group: Any) -> list[Any]:
    """Every rank's item. They are pickled, so keep them small."""
    items = [None] * dist.get_world_size(group)
    dist.all_gather_object(items, item, group=group)
    return items


def broadcast(tensors_by_source: Sequence[Iterable[torch.Tensor]], group: Any, *, as_float16: bool = False) -> None:
    """Overwrite `tensors_by_source[r]` with rank r's values, unseen by autograd.

    With `as_float16`, wider floats are rounded on every rank, the source included.
    """
    rank = dist.get_rank(group)
    waiting: deque[tuple[Any, _Parcel, bool]] = deque()
    in_flight = 0

    def finish_oldest() -> int:
        work, parcel, changes = waiting.popleft()
        work.wait()
        if changes:
            parcel.unpack()
        return parcel.payload.nbytes

    for source, tensors in enumerate(tensors_by_source):
        for members in _batches(tensors):
            first = members[0]
            rounds = as_float16 and first.dtype in (torch.float32, torch.float64)
            parcel = _Parcel(members, first.device, torch.float16 if rounds else first.dtype, filled=rank == source)
            work = dist.broadcast(parcel.payload, dist.get_global_rank(group, source), group, async_op=True)
            waiting.append((work, parcel, rounds or rank != source))
            in_flight += parcel.payload.nbytes
            while in_flight > _BYTES_IN_FLIGHT:
                in_flight -= finish_oldest()
    while waiting:
        finish_oldest()


def send(tensors: Iterable[torch.Tensor], recipients: Sequence[int], group: Any) -> None:
    """Send to ranks that call `receive` with tensors of the same shapes and dtypes."""
    device = message_device(group)
    for members in _batches(tensors, by_device=False):
        payload = _Parcel([member.to(device) for member in members], device, members[0].dtype, filled=True).payload
        for work in [dist.isend(payload, dist.get_global_rank(group, rank), group) for rank in recipients]:
            assert work is not None
            work.wait()


def receive(tensors: Iterable[torch.Tensor], source: int, group: Any) -> None:
    device = message_device(group)
    for members in _batches(tensors, by_device=False):
        parcel = _Parcel(members, device, members[0].dtype, filled=False)
        dist.recv(parcel.payload, dist.get_global_rank(group, source), group)
        parcel.unpack()


def _batches(tensors: Iterable[torch.Tensor], *, by_device: bool = True) -> Iterator[list[torch.Tensor]]:
    """Large tensors alone, and small ones of a kind together."""
    batches: dict[object, list[torch.Tensor]] = {}
    sizes: dict[object, int] = {}
    for tensor in tensors:
        size = tensor.nbytes
        if size >= _ALONE_BYTES:
            yield [tensor.data]
        elif size:
            kind = (tensor.dtype, tensor.device if by_device else None)
            batches.setdefault(kind, []).append(tensor.data)
            sizes[kind] = sizes.get(kind, 0) + size
            if sizes[kind] >= _PARCEL_BYTES:
                del sizes[kind]
                yield batches.pop(kind)
    yield from batches.values()


class _Parcel:
    """The bytes of one message. A lone tensor is its own parcel where it can be, and is not copied."""

    def __init__(self, members: list[torch.Tensor], device: torch.device, dtype: torch.dtype, *, filled: bool) -> None:
        first, self._members = members[0], members
        self._is_copy = len(members) > 1 or (first.device, first.dtype) != (device, dtype) or not first.is_contiguous()
        if not self._is_copy:
            flat = first
        elif filled:
            flat = flatten(members).to(device, dtype)
        else:
            flat = torch.empty(sum(map(torch.numel, members)), device=device, dtype=dtype)
        self._flat = flat.as_strided((flat.numel(),), (1,))
        self.payload = self._flat.view(torch.uint8)  # backends lack some dtypes

    def unpack(self) -> None:
        if self._is_copy:
            copy_from_flat(self._members, self._flat)
