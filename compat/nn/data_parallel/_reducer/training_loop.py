"""What ShardedDataParallel knows of the loop around it, and of its optimizers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from compat.nn.data_parallel._reducer.layout import Owner
from compat.optim.oss import OSS


class TrainingLoop:
    """Knows who needs each gradient, and whether a backward pass belongs to the wrapper or to the bare model."""

    def __init__(self, optimizers: list[OSS], group: Any, shards_gradients: bool) -> None:
        self._optimizers, self._shards_gradients = optimizers, shards_gradients
        self._ranks = dist.get_process_group_ranks(group)
        self.is_accumulating = False
        self._forward_depth = 0
        self._yet_to_step: set[int] = set()  # the ids of the optimizers that have not stepped since a forward pass
        if shards_gradients:
            for optimizer in optimizers:
                optimizer._sharing.economize(optimizer._owned(), optimizer.group)

    def parameters(self) -> list[torch.Tensor]:
        """The parameters of all optimizers, each once."""
        by_id: dict[int, torch.Tensor] = {}
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                by_id.update(zip(map(id, group["params"]), group["params"], strict=True))
        return list(by_id.values())

    def assign_gradients(self, parameters: list[torch.Tensor]) -> list[Owner]:
        """The rank that updates each parameter. Where several ranks do, all of them keep the gradient."""
        updaters: dict[torch.Tensor, set[Owner]] = {}
        for optimizer in self._optimizers:
            optimizer._sharing.expect_gradients(parameters)
            has_one_updater = self._shards_gradients and dist.get_process_group_ranks(optimizer.group) == self._ranks
            for rank, owned in enumerate(optimizer._owned()):
                for parameter in owned:
                    updaters.setdefault(parameter, set()).add(rank if has_one_updater else None)
        owners = []
        for parameter in parameters:
            ranks = updaters[parameter]
            owners.append(next(iter(ranks)) if len(ranks) == 1 else None)
        return owners

    def note_forward(self, *_: object) -> None:
        """Note a call of the wrapper, for which a backward pass may follow."""
        if torch.is_grad_enabled():
            self._yet_to_step.update(map(id, self._optimizers))

    def note_step(self, optimizer: OSS) -> None:
        self._yet_to_step.discard(id(optimizer))

    def note_graph_is_used_up(self) -> None:
        """Leave later passes alone unless they come through the wrapper's outputs. One rank may run them by itself."""
        self._yet_to_step.clear()

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """A context around the wrapper's call of its model."""
        self.note_forward()
        self._forward_depth += 1  # Lightning's manual optimization runs whole steps inside `forward`
        try:
            yield
        finally:
            self._forward_depth -= 1

    def wants_averaging(self, came_through_outputs: bool) -> bool:
        """Whether a backward pass counts. One that bypasses the outputs does while a forward pass awaits its own."""
        return not self.is_accumulating and bool(came_through_outputs or self._yet_to_step or self._forward_depth)
