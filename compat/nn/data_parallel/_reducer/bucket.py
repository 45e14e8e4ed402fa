"""Gradients that are averaged in one message."""

from collections.abc import Container
from typing import Any

import torch
import torch.distributed as dist

from compat import _collectives
from compat._torch.tensors import copy_all, count_sharing_memory, shares_memory, views_like
from compat.nn.data_parallel._reducer.layout import Owner

_BYTES_BEFORE_COPYING = 1 << 20  # small gradients are copied together


class Bucket:
    """One message. In each pass, `add` every member once its gradient is final, then `send`, then `finish`.

    A rank that keeps the result gets it as the members' `.grad`, and on any other rank `.grad` becomes None. While the
    message is on its way it is None on all, so that after a pass that raised, nothing lands in a zeroed gradient.
    """

    def __init__(self, members: list[torch.Tensor], owner: Owner, group: Any, *, as_float16: bool) -> None:
        first = members[0]
        self.members, self.owner, self._group = members, owner, group
        self.is_kept = owner in (None, dist.get_rank(group))
        # On the CPU, fresh memory would cost a page fault for every 4 KiB. An accelerator's allocator keeps its own.
        self._reuses_memory = len(members) > 1 and (self.is_kept or first.is_cpu)
        self.frees_memory = not (self.is_kept or self._reuses_memory)
        self._sizes = [member.nbytes for member in members]
        self.nbytes = sum(self._sizes)
        self.message_device = _collectives.message_device(group, first.device)
        self._message_dtype = torch.float16 if as_float16 and first.is_floating_point() else first.dtype.to_real()
        self._flat: torch.Tensor | None = None
        self._places: list[torch.Tensor] = []  # each member's view of `_flat`. A `.grad` is another tensor over it
        self._addresses: list[int] = []  # of those views
        self._start_over()

    def _start_over(self) -> None:
        self.absent: list[torch.Tensor] = []  # members without a gradient on this rank
        self._added = self._waiting_bytes = 0
        self._waiting: list[int] = []  # members whose gradients are still to be copied
        self._results: dict[int, torch.Tensor] = {}  # what becomes `.grad` of the members that have a gradient
        self._has_memory = False
        self._message: Any = None
        self._work: Any = None

    @property
    def is_full(self) -> bool:
        return self._added == len(self.members)

    @property
    def has_arrived(self) -> bool:
        return self._work.is_completed()

    def add(self, index: int) -> None:
        """Take the gradient of the member at this index, or note that it has none."""
        self._added += 1
        self._waiting.append(index)
        self._waiting_bytes += self._sizes[index]
        if self._waiting_bytes >= _BYTES_BEFORE_COPYING or self._added == len(self.members):
            with torch.no_grad():
                if not self._adopts_lone_gradient():
                    self._copy_waiting()
            self._waiting, self._waiting_bytes = [], 0

    @torch.no_grad()
    def send(self) -> None:
        """Divide the gradients by the number of ranks, and start their sum without waiting for it."""
        for index in self._results:
            self.members[index].grad = None
        self._real_values().div_(dist.get_world_size(self._group))
        self._message = self._real_values().to(self.message_device, self._message_dtype)
        if self.owner is None:
            self._work = dist.all_reduce(self._message, group=self._group, async_op=True)
        else:
            self._work = dist.reduce(self._message, group_dst=self.owner, group=self._group, async_op=True)

    @torch.no_grad()
    def finish(self, unused: Container[int] = ()) -> None:
        """Wait for the average. `unused` has the ids of the parameters for which no rank had a gradient."""
        self._work.wait()
        if self.is_kept:
            if self._message.data_ptr() != self._real_values().data_ptr():
                self._real_values().copy_(self._message)
            for index, member in enumerate(self.members):
                if index in self._results:
                    member.grad = self._results[index]
                elif id(member) not in unused:
                    member.grad = self._places[index].data
        if not self._reuses_memory:
            self._flat, self._places = None, []
        self._start_over()

    def _real_values(self) -> torch.Tensor:
        assert self._flat is not None
        return torch.view_as_real(self._flat).view(-1) if self._flat.is_complex() else self._flat

    def _adopts_lone_gradient(self) -> bool:
        """Make a lone gradient its own message, unless autograd has handed its memory to something else as well."""
        member, gradient = self.members[0], self.members[0].grad
        if len(self.members) > 1 or gradient is None or gradient.is_sparse or shares_memory(gradient):
            return False
        if gradient.stride() != torch.empty_like(member, device="meta").stride():
            return False
        self._flat = gradient.detach().as_strided((gradient.numel(),), (1,))
        self._results[0] = gradient
        return True

    def _copy_waiting(self) -> None:
        """Copy the waiting gradients into the message. A missing one counts as zeros."""
        if not self._has_memory:
            self._provide_memory()
        places, gradients = [], []
        for index in self._waiting:
            member, place = self.members[index], self._places[index]
            gradient = member.grad
            if gradient is None:
                self.absent.append(member)
                place.zero_()
            elif self.is_kept and _lies_at(gradient, self._addresses[index]):
                self._results[index] = gradient
            else:
                places.append(place)
                gradients.append(gradient.to_dense() if gradient.is_sparse else gradient)
                if self.is_kept:
                    member.grad = self._results[index] = place.data
                else:
                    member.grad = None
        copy_all(places, gradients)

    def _provide_memory(self) -> None:
        """Make sure that there is memory for the message which the script does not still refer to."""
        self._has_memory = True
        if self._flat is None or (self.is_kept and self._holds_kept_gradient(self._flat)):
            self._flat = self.members[0].new_empty(sum(member.numel() for member in self.members))
            self._places = views_like(self._flat, self.members)
            self._addresses = [place.data_ptr() for place in self._places]

    def _holds_kept_gradient(self, flat: torch.Tensor) -> bool:
        """Whether the script still has an earlier pass's gradient in this memory, which is no longer a `.grad`."""
        outsiders = count_sharing_memory(flat) - 1 - len(self._places)
        if not outsiders:
            return False
        in_use = sum(map(_lies_at, [member.grad for member in self.members], self._addresses))
        return in_use < min(outsiders, len(self.members))


def _lies_at(gradient: torch.Tensor | None, address: int) -> bool:
    return gradient is not None and not gradient.is_sparse and gradient.data_ptr() == address
