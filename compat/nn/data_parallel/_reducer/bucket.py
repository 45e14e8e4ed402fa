"""Gradients that are averaged in one message.

The message also says, at no cost, which parameters no rank used. A rank that has no gradient starts its place with
-0.0, and one that has never does. In IEEE arithmetic a sum is -0.0 only if all its terms are.
"""

import itertools
from typing import Any

import torch
import torch.distributed as dist

from compat import _collectives
from compat._torch.tensors import copy_all, shares_memory, views_like
from compat.nn.data_parallel._reducer.layout import Owner

_BYTES_BEFORE_COPYING = 1 << 20  # small gradients are copied together


class Bucket:
    """One message. In each pass, `add` every member once its gradient is final, then `send`, then `finish`.

    A rank that keeps the result gets it as the members' `.grad`. On any other rank `.grad` becomes None.
    """

    def __init__(self, members: list[torch.Tensor], owner: Owner, group: Any, *, as_float16: bool) -> None:
        first = members[0]
        self.members, self.owner, self._group = members, owner, group
        self.is_kept = owner in (None, dist.get_rank(group))
        # On the CPU, fresh memory would cost a page fault for every 4 KiB. An accelerator's allocator keeps its own.
        self._reuses_memory = len(members) > 1 and (self.is_kept or first.is_cpu)
        self.frees_memory = not (self.is_kept or self._reuses_memory)
        self.nbytes = sum(member.nbytes for member in members)
        self._offsets = list(itertools.accumulate((member.numel() for member in members), initial=0))
        self._message_dtype = torch.float16 if as_float16 and first.is_floating_point() else first.dtype.to_real()
        self._message_device = _collectives.message_device(group, first.device)
        reals_per_element = 2 if first.is_complex() else 1
        self._starts = torch.tensor(self._offsets[:-1], device=self._message_device) * reals_per_element
        self._zeros = torch.zeros(len(members), dtype=self._message_dtype, device=self._message_device)
        self._flat: torch.Tensor | None = None
        self._views: list[torch.Tensor] = []
        self._start_over()

    def _start_over(self) -> None:
        self._added = self._waiting_bytes = 0
        self._waiting: list[int] = []  # members whose gradients are still to be copied
        self._absent: list[int] = []  # members without a gradient on this rank
        self._message: Any = None
        self._work: Any = None

    @property
    def is_full(self) -> bool:
        return self._added == len(self.members)

    @property
    def has_arrived(self) -> bool:
        return self._work.is_completed()

    def add(self, index: int) -> None:
        self._added += 1
        self._waiting.append(index)
        self._waiting_bytes += self.members[index].nbytes
        if self._waiting_bytes >= _BYTES_BEFORE_COPYING or self._added == len(self.members):
            with torch.no_grad():
                if not self._adopts_lone_gradient():
                    self._copy_waiting()
            self._waiting, self._waiting_bytes = [], 0

    @torch.no_grad()
    def send(self) -> None:
        self._real_values().div_(dist.get_world_size(self._group))
        self._message = message = self._real_values().to(self._message_device, self._message_dtype)
        message.index_add_(0, self._starts, self._zeros)  # turns -0.0 into +0.0
        if self._absent:
            message.index_fill_(0, self._starts[self._absent], -0.0)
        if self.owner is None:
            self._work = dist.all_reduce(message, group=self._group, async_op=True)
        else:
            self._work = dist.reduce(message, group_dst=self.owner, group=self._group, async_op=True)

    @torch.no_grad()
    def finish(self) -> None:
        self._work.wait()
        if self.is_kept:
            if self._message.data_ptr() != self._real_values().data_ptr():
                self._real_values().copy_(self._message)
            if self._absent:
                self._adopt_gradients_of_other_ranks()
        if not self._reuses_memory:
            self._flat, self._views = None, []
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
        if not self.is_kept:
            member.grad = None
        return True

    def _copy_waiting(self) -> None:
        if self._flat is None:
            self._flat = self.members[0].new_empty(self._offsets[-1])
            self._views = views_like(self._flat, self.members)
        views, gradients = [], []
        for index in self._waiting:
            member = self.members[index]
            gradient, view = member.grad, self._view(index)
            if gradient is None:
                self._absent.append(index)
                view.zero_()
            elif gradient is not view:
                views.append(view)
                gradients.append(gradient.to_dense() if gradient.is_sparse else gradient)
                member.grad = view if self.is_kept else None
        copy_all(views, gradients)

    def _view(self, index: int) -> torch.Tensor:
        """A member's place in the message. One that served as a `.grad` may have been given other `.data` since."""
        assert self._flat is not None
        view, start = self._views[index], self._offsets[index]
        if self.is_kept and view.data_ptr() != self._flat.data_ptr() + start * self._flat.itemsize:
            place = self._flat[start : self._offsets[index + 1]]
            view = self._views[index] = views_like(place, [self.members[index]])[0]
        return view

    def _adopt_gradients_of_other_ranks(self) -> None:
        firsts = self._message[self._starts[self._absent]].cpu()
        is_unused = (firsts == 0) & firsts.signbit()
        for index, unused in zip(self._absent, is_unused.tolist(), strict=True):
            if not unused:
                self.members[index].grad = self._views[index]
