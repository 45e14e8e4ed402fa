"""fairscale's ShardedDataParallel, on a DistributedDataParallel that it holds."""

import contextlib
import dataclasses
import itertools
import logging
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from compat import _collectives
from compat._imports import mirror_fairscale
from compat._torch.modules import own_parameters
from compat._torch.tensors import zero_all
from compat.nn.data_parallel._gradient_averaging import GradientAverager
from compat.optim.oss import OSS

__all__ = ["ShardedDataParallel"]

mirror_fairscale(__name__)

_logger = logging.getLogger(__name__)


class ShardedDataParallel(nn.Module):
    """Averages the gradients of the OSS optimizers' parameters over `process_group`, during the backward pass.

    Unlike in fairscale, every rank ends up with every gradient. All ranks must build the wrapper and run each backward
    pass outside `no_sync`. With `broadcast_buffers` and a model that has buffers, all must run each forward pass too.

    It is not a subclass of DistributedDataParallel, because frameworks treat the two differently.
    """

    def __init__(
        self,
        module: nn.Module,
        sharded_optimizer: OSS | Sequence[OSS],
        process_group: Any = None,
        broadcast_buffers: bool = True,
        sync_models_at_startup: bool = True,
        reduce_buffer_size: int = 2**23,
        auto_refresh_trainable: bool = True,
        reduce_fp16: bool = False,
        warn_on_trainable_params_changed: bool = True,
        *,
        find_unused_parameters: bool = True,
    ) -> None:
        super().__init__()
        self.module = module
        self._process_group = dist.group.WORLD if process_group is None else process_group
        if dist.get_rank(self._process_group) < 0:
            raise ValueError(f"Rank {dist.get_rank()} is not in `process_group`. Wrap only on the ranks of the group.")
        self._sharded_optimizers = _as_list(sharded_optimizer)
        self.enable_broadcast_buffers = broadcast_buffers
        self._warn_on_trainable_params_changed = warn_on_trainable_params_changed

        devices = {parameter.device for parameter in module.parameters()}
        if len({device.type for device in devices}) != 1:
            raise ValueError(f"The model needs parameters on one type of device, and has {sorted(map(str, devices))}.")
        self.is_multi_device_module = len(devices) > 1
        self.device_type = devices.pop().type

        if reduce_fp16 and reduce_buffer_size > 0:
            warnings.warn("As in fairscale, reduce_fp16 is turned off unless reduce_buffer_size=0.", stacklevel=2)
            reduce_fp16 = False
        if sync_models_at_startup:
            self._sync_model()
        self._training_loop = loop = _TrainingLoop(self._sharded_optimizers)
        self.register_forward_pre_hook(loop.note_forward)  # for subclasses whose `forward` bypasses this one
        self._trainable_mask = [parameter.requires_grad for parameter in loop.parameters()]
        self._averager = GradientAverager(
            module, loop.parameters, loop.wants_averaging, self._process_group, reduce_fp16
        )

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self.enable_broadcast_buffers and not self._training_loop.is_accumulating:
            self.sync_buffers()
        if not torch.is_grad_enabled():
            return self.module(*inputs, **kwargs)
        self._check_parameters()
        self._averager.refresh()
        with self._training_loop.forward():
            output = self.module(*inputs, **kwargs)
        self._averager.watch(_tensors_in(output))
        return output

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside accumulate gradients locally. The next one outside, or `reduce`, averages the sum."""
        loop = self._training_loop
        was_accumulating, loop.is_accumulating = loop.is_accumulating, True
        try:
            yield
        finally:
            loop.is_accumulating = was_accumulating

    def reduce(self) -> None:
        """Average the gradients that were accumulated under `no_sync`. Every rank must call it."""
        self._averager.average_now()

    def sync_buffers(self, blocking: bool = False) -> None:
        """Give every rank the first rank's buffers. Every rank must call it, and it always blocks."""
        _collectives.broadcast([self.module.buffers()], self._process_group)

    def _replica_group(self) -> Any:
        return self._process_group

    def refresh_trainable(self) -> None:
        """Optional: freezing and unfreezing are noticed without it."""
        self._averager.refresh()

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Reset the gradients. The default is fairscale's, not torch's."""
        parameters: list[Any] = self._training_loop.parameters()  # some may be outside the model
        parameters += (p for module in self.modules() for p in own_parameters(module).values() if p is not None)
        gradients = []
        for parameter in {id(parameter): parameter for parameter in parameters}.values():
            if (gradient := parameter.grad) is None:
                continue
            if set_to_none:
                parameter.grad = None
            else:
                if gradient.requires_grad:
                    parameter.grad = gradient = gradient.detach()
                gradients.append(gradient)
        zero_all(gradients)

    def __getattr__(self, name: str) -> Any:
        """Attributes that the wrapper lacks are the model's."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module":
                raise
            if name == "process_group":  # public in early releases, and ClassyVision reads it
                return getattr(self.module, name, self._process_group)
            return getattr(self.module, name)

    def _sync_model(self) -> None:
        # Not `parameters()` and `buffers()`: a buffer that is left out of the state dict stays each rank's own.
        state = self.module.state_dict(keep_vars=True).values()
        tensors = list(dict.fromkeys(value for value in state if torch.is_tensor(value)))
        with _collectives.sending_from(next(self.module.parameters()).device):
            layouts = _collectives.gather_objects([(tuple(t.shape), t.dtype) for t in tensors], self._process_group)
        for rank, layout in enumerate(layouts):
            for first, other in itertools.zip_longest(layouts[0], layout):
                if first != other:
                    raise RuntimeError(
                        f"The models differ: where rank 0 has a tensor {first}, rank {rank} has {other}."
                    )
        _collectives.broadcast([tensors], self._process_group)

    def _check_parameters(self) -> None:
        parameters = self._training_loop.parameters()
        if any((gradient := parameter.grad) is not None and gradient.requires_grad for parameter in parameters):
            raise RuntimeError("ShardedDataParallel cannot average gradients that themselves require a gradient.")
        mask = [parameter.requires_grad for parameter in parameters]
        if mask != self._trainable_mask and self._warn_on_trainable_params_changed:
            _logger.warning("ShardedDataParallel noticed that the set of trainable parameters has changed.")
        self._trainable_mask = mask


class _TrainingLoop:
    """Knows whether a backward pass belongs to the wrapper, or to code that uses the bare model."""

    def __init__(self, optimizers: list[OSS]) -> None:
        self._optimizers = optimizers
        self.is_accumulating = False
        self._forward_depth = 0
        self._yet_to_step: set[int] = set()
        yet_to_step = self._yet_to_step  # the hooks must not keep `self` alive
        for optimizer in optimizers:
            handle = optimizer.register_step_post_hook(lambda stepped, *_: yet_to_step.discard(id(stepped)))
            weakref.finalize(self, handle.remove)

    def parameters(self) -> list[torch.Tensor]:
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return list({id(parameter): parameter for group in groups for parameter in group["params"]}.values())

    def note_forward(self, *_: object) -> None:
        if torch.is_grad_enabled():
            self._yet_to_step.update(map(id, self._optimizers))

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        self.note_forward()
        self._forward_depth += 1  # Lightning's manual optimization runs whole steps inside `forward`
        try:
            yield
        finally:
            self._forward_depth -= 1

    def wants_averaging(self, came_through_outputs: bool) -> bool:
        return not self.is_accumulating and bool(came_through_outputs or self._yet_to_step or self._forward_depth)


def _as_list(optimizers: OSS | Sequence[OSS]) -> list[OSS]:
    listed = list(optimizers) if isinstance(optimizers, Sequence) else [optimizers]
    for optimizer in listed:
        if not isinstance(optimizer, OSS):
            raise TypeError(
                f"sharded_optimizer must be an OSS or a list of them, not {type(optimizer).__name__}. "
                "With any other optimizer, use torch's DistributedDataParallel."
            )
    if not listed:
        raise ValueError("sharded_optimizer is an empty list, so no gradient would be averaged.")
    return listed


def _tensors_in(output: Any) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        yield output
    elif isinstance(output, list | tuple):
        for item in output:
            yield from _tensors_in(item)
    elif isinstance(output, Mapping):
        yield from _tensors_in(list(output.values()))
    elif dataclasses.is_dataclass(output):
        yield from _tensors_in([getattr(output, field.name, None) for field in dataclasses.fields(output)])
