"""The second half of an OSS step: each rank sends the parameters that it has updated to the others."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from compat import _collectives
from compat._torch.tensors import views_like

Owned = list[list[torch.Tensor]]  # each rank's parameters


class Sharing:
    """Knows which parameters to send, and in what messages.

    It is changed in place, because Lightning works with a shallow copy of the OSS object.
    """

    def __init__(self) -> None:
        self._blocks: dict[_FlatParameters, int] = {}  # with their owners
        self._never_trained: set[torch.Tensor] = set()

    def economize(self, owned: Owned, group: Any) -> None:
        """From now on send one message for each rank, as fairscale does. Parameters become views of those messages.

        Every rank must call this. `expect_gradients` must then be told of a frozen parameter that gets a gradient.
        """
        self._blocks = {}
        for owner, parameters in enumerate(owned):
            kinds: dict[object, list[torch.Tensor]] = {}
            for parameter in parameters:
                if parameter.requires_grad and parameter.numel() and type(parameter.data) is torch.Tensor:
                    kinds.setdefault((parameter.dtype, parameter.device), []).append(parameter)
            self._blocks.update((_FlatParameters(members), owner) for members in kinds.values())
        self._never_trained = set()  # so that the ranks confer on all that are frozen
        self._never_trained = self._frozen_without_gradient(owned, group)

    def expect_gradients(self, parameters: Iterable[torch.Tensor]) -> None:
        """Note that these parameters are trained, and so may have a gradient when they are frozen later."""
        self._never_trained.difference_update(parameters)

    def run(self, owned: Owned, group: Any, *, as_float16: bool) -> None:
        """Give every rank the owners' values. Every rank of `group` must call this."""
        rank = dist.get_rank(group)
        unchanged = self._frozen_without_gradient(owned, group)
        blocks = self._blocks_to_send(unchanged)
        left_out = set(map(id, unchanged))
        for block in blocks:
            left_out.update(map(id, block.members))
        messages = []
        for parameters in owned:
            messages.append([parameter for parameter in parameters if id(parameter) not in left_out])
        for block, owner in blocks.items():
            messages[owner].append(block.flat)
            if owner == rank:
                block.read_strays()
        _collectives.broadcast(messages, group, as_float16=as_float16)
        for block in blocks:
            block.write_strays()

    def _blocks_to_send(self, unchanged: set[torch.Tensor]) -> dict["_FlatParameters", int]:
        """The blocks that can serve as messages in this step, with their owners."""
        for block in self._blocks:
            block.find_strays()
        self._blocks = {block: owner for block, owner in self._blocks.items() if block.fits_members()}
        if not unchanged:
            return self._blocks
        return {block: owner for block, owner in self._blocks.items() if unchanged.isdisjoint(block.members)}

    def _frozen_without_gradient(self, owned: Owned, group: Any) -> set[torch.Tensor]:
        """The parameters that no step has moved. A frozen one moves if it has a gradient, as only its owner knows."""
        frozen = [parameter for parameter in itertools.chain(*owned) if not parameter.requires_grad]
        if not frozen:
            return set()
        moved = {p for p in owned[dist.get_rank(group)] if not p.requires_grad and p.grad is not None}
        if not moved.isdisjoint(self._never_trained):
            raise RuntimeError(
                "A frozen parameter has a gradient that no backward pass through ShardedDataParallel gave it, and only "
                "this rank would update it. Set its `.grad` to None."
            )
        in_doubt = [p for p in frozen if p not in self._never_trained]
        if in_doubt:
            device = _collectives.message_device(group, frozen[0].device)
            flags = torch.tensor([p in moved for p in in_doubt], dtype=torch.int32, device=device)
            moved = set(itertools.compress(in_doubt, _collectives.combined(flags, group).tolist()))
        return set(frozen) - moved


class _FlatParameters:
    """Parameters end to end in one tensor. A stray is one whose `.data` was replaced since, perhaps on one rank."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        # In this order each starts at a multiple of the largest power of two in its size, which fast kernels need.
        self.members = sorted(parameters, key=lambda p: p.numel() & -p.numel(), reverse=True)
        self.flat = parameters[0].new_empty(sum(p.numel() for p in parameters))
        self._views = views_like(self.flat, self.members)
        self._strays: list[tuple[torch.Tensor, torch.Tensor]] = []  # each with its place in the block
        for parameter, view in zip(self.members, self._views, strict=True):
            parameter.data = view.copy_(parameter.detach())

    def find_strays(self) -> None:
        pairs = zip(self.members, self._views, strict=True)
        self._strays = [(parameter, view) for parameter, view in pairs if parameter.data_ptr() != view.data_ptr()]

    def fits_members(self) -> bool:
        """Whether the members can still be sent in this block, which they cannot after a cast or a move."""
        for parameter, view in self._strays:
            if (parameter.dtype, parameter.device, parameter.shape) != (view.dtype, view.device, view.shape):
                return False
        return True

    def read_strays(self) -> None:
        for parameter, view in self._strays:
            view.copy_(parameter.data)

    def write_strays(self) -> None:
        for parameter, view in self._strays:
            parameter.data.copy_(view)
