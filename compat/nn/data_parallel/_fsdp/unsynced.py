"""The gradients from `no_sync()`, which wait in `.grad` with the shape of the whole unit, as they do in fairscale.

So whatever a script does to `.grad` between two micro-batches, such as zeroing or scaling, happens to them.
"""

import functools
import weakref
from typing import Any

import torch

from compat._torch.tensors import write_count

# By the id of the shard. Two wrappers can share a parameter, whose `.grad` then collects the gradients of both.
_by_shard: weakref.WeakValueDictionary[int, "UnsyncedGradient"] = weakref.WeakValueDictionary()
_maybe_waiting: weakref.WeakSet["UnsyncedGradient"] = weakref.WeakSet()


class UnsyncedGradient:
    """This rank's sum of gradients for one unit, from the first pass under `no_sync()` until a pass reduces it.

    What `.grad` held before has the shape of the shard, and is set aside meanwhile.
    """

    def __init__(self, shard: Any) -> None:
        self.shard = shard
        self._set_aside: torch.Tensor | None = None
        self._writes = 0  # to `.grad`, after the last addition
        self._diversion: tuple[Any, Any] | None = None  # autograd's node for the shard, and the hook on it

    @classmethod
    def of(cls, shard: torch.Tensor) -> "UnsyncedGradient":
        """The one instance for this shard. It lives for as long as a caller keeps it."""
        return _by_shard.setdefault(id(shard), cls(shard))

    def is_waiting(self) -> bool:
        """Whether `.grad` holds a gradient that is not reduced. This first notices what the script has done to it."""
        if self._diversion is None:
            return False
        gradient = self.shard.grad
        if gradient is None or gradient.shape != self.shard._orig_size:
            self._stop_waiting()
            return False
        if self._set_aside is not None and write_count(gradient) != self._writes and not gradient.any():
            self._set_aside = None  # zero_grad() is meant for all that was accumulated
        return True

    @torch.no_grad()
    def add(self, padded: torch.Tensor) -> None:
        """Add this rank's gradient of the whole unit, which may end in padding."""
        shape = self.shard._orig_size
        gradient = padded[: shape.numel()].view(shape)
        if self.is_waiting():
            self.shard.grad.add_(gradient.to(self.shard.grad.device))
        else:
            self._start_waiting(gradient)
        self._writes = write_count(self.shard.grad)

    @torch.no_grad()
    def move_into(self, padded: torch.Tensor) -> None:
        """Add the waiting gradient to one that is about to be reduced, and give `.grad` back what was set aside."""
        waiting = self.shard.grad.reshape(-1)
        padded[: len(waiting)].add_(waiting.to(padded.device))
        self.shard.grad = None if self._set_aside is None else self._set_aside.to(self.shard)
        self._stop_waiting()

    @torch.no_grad()
    def add_to_shard(self, gradient: torch.Tensor) -> None:
        """Add a gradient that has the shard's shape and needs no reducing."""
        if self.is_waiting():
            self._set_aside = gradient.clone() if self._set_aside is None else self._set_aside.add_(gradient)
        else:
            self.shard.grad = gradient if self.shard.grad is None else self.shard.grad.add_(gradient)

    def _start_waiting(self, gradient: torch.Tensor) -> None:
        self._set_aside = self.shard.grad
        # torch lets only `.data` give a gradient another shape than its parameter's.
        self.shard.grad = torch.empty_like(self.shard)
        self.shard.grad.data = gradient
        node = torch.autograd.graph.get_gradient_edge(self.shard).node
        self._diversion = node, node.register_prehook(functools.partial(_divert, id(self.shard)))
        _maybe_waiting.add(self)

    def _stop_waiting(self) -> None:
        if self._diversion is not None:
            self._diversion[1].remove()
        self._set_aside = self._diversion = None
        _maybe_waiting.discard(self)


def shards_with_waiting_gradients() -> set[torch.Tensor]:
    """The shards, of any model, whose `.grad` is not reduced yet."""
    return {unsynced.shard for unsynced in list(_maybe_waiting) if unsynced.is_waiting()}


def _divert(shard_id: int, gradients: tuple[torch.Tensor | None]) -> tuple[None] | None:
    """Keep autograd from adding a gradient of the shard itself, as a penalty on `parameters()` has, to a whole one."""
    unsynced, gradient = _by_shard.get(shard_id), gradients[0]
    if gradient is None or unsynced is None or not unsynced.is_waiting():
        return None
    if unsynced.shard.requires_grad:
        unsynced.add_to_shard(gradient)
    return (None,)
