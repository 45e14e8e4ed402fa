"""A live optimizer, in terms of the plain model's tensors."""

from typing import Any

import torch
from torch.distributed.optim import ZeroRedundancyOptimizer

from compat.checkpoint.descriptions.protocol import as_wrapper
from compat.checkpoint.errors import MismatchError, UnsupportedError, listing
from compat.checkpoint.layouts.optimizer import Entry, parameter_ids, settings
from compat.checkpoint.live.view.model import LiveModel, LiveTensor

SCALAR_STATE = frozenset({"step", "mu_product", "eta", "mu"})  # beside a 0-dim parameter, no shape tells them apart


class LiveOptimizer:
    """A running optimizer as this rank sees it.

    `outer` has all parameters, and `inner` has the state of those that this rank updates. They are one object, except
    for OSS and ZeroRedundancyOptimizer. `wrapper` is something around both, such as AdaScale.
    """

    def __init__(self, optimizer: Any, model: LiveModel) -> None:
        self.wrapper = as_wrapper(optimizer)
        self.wrapper_state: dict[str, Any] = {}
        if self.wrapper is not None:
            optimizer, self.wrapper_state = self.wrapper._wrapped_optimizer(), self.wrapper._wrapper_state()
        self.outer, self.is_partitioned = optimizer, isinstance(optimizer, ZeroRedundancyOptimizer)
        self.inner: Any = getattr(optimizer, "optim", None) if self.is_partitioned else optimizer  # has the state
        if not isinstance(self.inner, torch.optim.Optimizer):
            advice = "Pass the torch optimizer itself. ZeroRedundancyOptimizer needs overlap_with_ddp=False."
            raise UnsupportedError(f"the state of this {type(optimizer).__name__} cannot be reached", advice=advice)
        # A subclass, a wrapper or a hook can make the state dict more than `state` and `param_groups` show.
        packed = self.inner.state_dict()
        self.surplus = [str(key) for key in packed if key not in ("state", "param_groups")]
        groups = optimizer.param_groups if self.is_partitioned or self.surplus else packed["param_groups"]
        self.settings = [settings(group) for group in groups]
        self.groups = _tensors_by_group(optimizer, model)
        self.holders: list[torch.Tensor] = []  # the parameters that this rank updates
        for group in self.inner.param_groups:
            self.holders += group["params"]

    def state(self) -> dict[torch.Tensor, Entry]:
        """What the optimizer would save for each parameter that this rank updates."""
        packed = self.inner.state_dict()
        ids = {} if self.surplus else dict(zip(parameter_ids(packed), self.holders, strict=True))
        known = {*ids, *self.wrapper_state}
        if others := self.surplus or [key for key in packed["state"] if key not in known]:
            raise UnsupportedError(
                f"the optimizer has state under {listing(others)}, which belongs to no parameter",
                advice="Pass no optimizer, and put its state_dict() into extra, or into a file for each rank.",
            )
        return {holder: packed["state"].get(key) or {} for key, holder in ids.items()}


def _tensors_by_group(optimizer: Any, model: LiveModel) -> list[list[LiveTensor]]:
    """The tensors of each group, in the order that an optimizer of the plain model would have."""
    position = {tensor: index for index, tensor in enumerate(model.tensors)}
    groups = []
    for index, group in enumerate(optimizer.param_groups):
        tensors: list[LiveTensor] = []
        for holder in group["params"]:
            if not model.held_by(holder):
                raise MismatchError(
                    f"group {index} of the optimizer has a parameter that is not the model's",
                    advice="Build the optimizer after wrapping and to_empty(), and pass a module that holds all of "
                    "its parameters.",
                )
            tensors += model.held_by(holder)
        order = [model.holder_order.get(id(holder), -1) for holder in group["params"]]
        only_flattening_moved = any(tensor.is_flattened for tensor in tensors) and order == sorted(order)
        groups.append(sorted(tensors, key=position.__getitem__) if only_flattening_moved else tensors)
    return groups
