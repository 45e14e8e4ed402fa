"""The device from which a rank sends, and many tensors in few messages. Ranks are numbered within the group."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from compat._torch.tensors import copy_from_flat, flatten

CPU = torch.device("cpu")

_ALONE_BYTES = 1 << 20  # from this size on, a message of its own costs less than a copy
_PARCEL_BYTES = 16 << 20
_BYTES_IN_FLIGHT = 256 << 20  # bounds the memory of the copies that wait to arrive


def current_accelerator() -> torch.device:
    """This rank's accelerator, or the CPU if there is none."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return CPU
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def message_device(group: Any, near: torch.device = CPU) -> torch.device:
    """The device from which this rank sends values that are on `near`. The shims choose it nowhere else.

    That is `near` itself if the group can send from it, or else the CPU. NCCL can do neither for values on the CPU,
    which then go through the device that the group is bound to, or through the current one.
    """
    device_types = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if near.type in device_types:
        return near
    if "cpu" in device_types:
        return CPU
    bound = getattr(group or dist.group.WORLD, "bound_device_id", None)
    return bound or torch.device(device_types[0], torch.accelerator.current_device_index())


def sending_from(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Make `device` the current accelerator. Scripts often move the model there and never select it."""
    if device.type == "cpu" or device.type != current_accelerator().type:
        return contextlib.nullcontext()
    return torch.accelerator.device_index(device.index)


def gather_objects(item: Any, group: Any) -> list[Any]:
    """Every rank's item. They are pickled, so keep them small."""
    items = [None] * dist.get_world_size(group)
    with sending_from(message_device(group)):
        dist.all_gather_object(items, item, group=group)
    return items


def combined(values: torch.Tensor, group: Any, operation: Any = dist.ReduceOp.SUM) -> torch.Tensor:
    """All ranks' values reduced elementwise, on the device of `values`, which this may overwrite."""
    message = values.to(message_device(group, values.device))
    dist.all_reduce(message, operation, group)
    return message.to(values.device)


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
            dtype = torch.float16 if rounds else first.dtype
            parcel = _Parcel(members, message_device(group, first.device), dtype, filled=rank == source)
            work = dist.broadcast(parcel.payload, dist.get_global_rank(group, source), group, async_op=True)
            waiting.append((work, parcel, rounds or rank != source))
            in_flight += parcel.payload.nbytes
            while in_flight > _BYTES_IN_FLIGHT:
                in_flight -= finish_oldest()
    while waiting:
        finish_oldest()


def deliver(tensors: Iterable[torch.Tensor], source: int, group: Any) -> None:
    """Copy `source`'s tensors into the other ranks', wherever they are. A rank that wants none passes meta tensors.

    It is a broadcast, because NCCL would make a communicator for each pair of ranks that sends and receives.
    """
    device, is_source = message_device(group), dist.get_rank(group) == source
    for members in _batches(tensors, by_device=False):
        on_one_device = [member.to(device) for member in members] if is_source else members
        parcel = _Parcel(on_one_device, device, members[0].dtype, filled=is_source)
        dist.broadcast(parcel.payload, dist.get_global_rank(group, source), group)
        if not is_source and not members[0].is_meta:
            parcel.unpack()


def _batches(tensors: Iterable[torch.Tensor], *, by_device: bool = True) -> Iterator[list[torch.Tensor]]:
    """The members of each message: large tensors alone, and small ones of a kind together."""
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
            copy_from_flat(self._members, self._flat.to(self._members[0].device))
