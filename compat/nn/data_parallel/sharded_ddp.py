"""fairscale's ShardedDataParallel, on torch's collectives."""

import contextlib
import dataclasses
import itertools
import logging
import os
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from compat import _collectives
from compat._imports import mirror_fairscale
from compat._tables.arguments import takes_older_arguments
from compat._torch.modules import all_modules, own_buffers, own_parameters
from compat._torch.tensors import zero_all
from compat.nn.data_parallel._hooks import weakly
from compat.nn.data_parallel._reducer.reducer import Reducer
from compat.nn.data_parallel._reducer.training_loop import TrainingLoop
from compat.optim.adascale import AdaScale
from compat.optim.oss import OSS

__all__ = ["ShardedDataParallel"]

mirror_fairscale(__name__)

_logger = logging.getLogger(__name__)

_VARIABLE = "COMPAT_SHARD_GRADIENTS"
_YES, _NO = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


class ShardedDataParallel(nn.Module):
    """Averages the gradients of the OSS optimizers' parameters over `process_group`, during the backward pass.

    Unlike in fairscale, every rank ends up with every gradient. With `shard_gradients`, a rank keeps only those of the
    parameters that it updates. If that is not given, the environment variable COMPAT_SHARD_GRADIENTS decides.

    All ranks must build the wrapper and run each backward pass outside `no_sync`. With `broadcast_buffers` and a model
    that has buffers, all must run each forward pass too.

    It is not a subclass of DistributedDataParallel, because frameworks treat the two differently.
    """

    @takes_older_arguments("ShardedDataParallel")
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
        shard_gradients: bool | None = None,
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
            warnings.warn("As in fairscale, reduce_fp16 is turned off unless reduce_buffer_size=0.", stacklevel=3)
            reduce_fp16 = False
        if dist.get_world_size(self._process_group) > 1:
            _warn_of_max_norm(module)
        shards_gradients = _sharding_from_environment() if shard_gradients is None else bool(shard_gradients)
        if sync_models_at_startup:
            self._sync_model()
            self._check_same_mode(shards_gradients)
        self._training_loop = loop = TrainingLoop(self._sharded_optimizers, self._process_group, shards_gradients)
        self.register_forward_pre_hook(loop.note_forward)  # for subclasses whose `forward` bypasses this one
        self._trainable_mask = [parameter.requires_grad for parameter in loop.parameters()]
        self._reducer = Reducer(
            module, loop, self._process_group, bucket_elements=max(reduce_buffer_size, 0), as_float16=reduce_fp16
        )
        for optimizer in self._sharded_optimizers:
            handle = optimizer.register_step_post_hook(weakly(self._after_step))
            weakref.finalize(self, handle.remove)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self.enable_broadcast_buffers and not self._training_loop.is_accumulating:
            self.sync_buffers()
        if not torch.is_grad_enabled():
            return self.module(*inputs, **kwargs)
        self._check_parameters()
        self._reducer.refresh()
        with self._training_loop.forward():
            output = self.module(*inputs, **kwargs)
        self._reducer.watch(_tensors_in(output))
        return output

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A context in which gradients accumulate locally. The next pass outside, or `reduce`, averages the sum."""
        loop = self._training_loop
        was_accumulating, loop.is_accumulating = loop.is_accumulating, True
        try:
            yield
        finally:
            loop.is_accumulating = was_accumulating

    def reduce(self) -> None:
        """Average the gradients that were accumulated under `no_sync`. Every rank must call it."""
        self._reducer.average_now()

    def sync_buffers(self, blocking: bool = False) -> None:
        """Give every rank the first rank's buffers. Every rank must call it, and it always blocks."""
        buffers: dict[int, torch.Tensor] = {}
        for module in all_modules(self.module):
            for buffer in own_buffers(module).values():
                if buffer is not None:
                    buffers[id(buffer)] = buffer
        if buffers:
            with self._sending():
                _collectives.broadcast([buffers.values()], self._process_group)

    def _replica_group(self) -> Any:
        return self._process_group

    def refresh_trainable(self) -> None:
        """Notice freezing and unfreezing. Each pass does that anyway."""
        self._reducer.refresh()

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Reset the gradients. The default is fairscale's, not torch's."""
        parameters: list[Any] = self._training_loop.parameters()  # some may be outside the model
        for module in all_modules(self):
            parameters += own_parameters(module).values()
        gradients = []
        for parameter in {id(parameter): parameter for parameter in parameters}.values():
            if parameter is None or (gradient := parameter.grad) is None:
                continue
            if set_to_none:
                parameter.grad = None
            else:
                if gradient.requires_grad:
                    parameter.grad = gradient = gradient.detach()
                gradients.append(gradient)
        zero_all(gradients)
        self._reducer.averages.forget_all()

    def __getattr__(self, name: str) -> Any:
        """An attribute of the wrapper, or else of the model."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module":
                raise
            if name == "process_group":  # public in early releases, and ClassyVision reads it
                return getattr(self.module, name, self._process_group)
            return getattr(self.module, name)

    def _sync_model(self) -> None:
        """Give every rank the first rank's state, or raise on all if their models differ."""
        # Not `parameters()` and `buffers()`: a buffer that is left out of the state dict stays each rank's own.
        state = self.module.state_dict(keep_vars=True).values()
        tensors = list(dict.fromkeys(value for value in state if torch.is_tensor(value)))
        local_layout = [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]
        with self._sending():
            layouts = _collectives.gather_objects(local_layout, self._process_group)
        for rank, layout in enumerate(layouts):
            for first, other in itertools.zip_longest(layouts[0], layout):
                if first != other:
                    raise RuntimeError(
                        f"The models differ: where rank 0 has a tensor {first}, rank {rank} has {other}."
                    )
        with self._sending():
            _collectives.broadcast([tensors], self._process_group)

    def _check_same_mode(self, shards_gradients: bool) -> None:
        with self._sending():
            modes = _collectives.gather_objects(shards_gradients, self._process_group)
        if len(set(modes)) > 1:
            raise ValueError(f"The ranks disagree on shard_gradients: {modes}. Set {_VARIABLE} on every machine.")

    def _sending(self) -> contextlib.AbstractContextManager[object]:
        return _collectives.sending_from(next(self.module.parameters()).device)

    def _after_step(self, optimizer: OSS, *_: object) -> None:
        self._training_loop.note_step(optimizer)
        self._reducer.averages.note_step()

    def _check_parameters(self) -> None:
        """Refuse gradients that are part of a graph, and log a change of the trainable parameters."""
        parameters = self._training_loop.parameters()
        if any((gradient := parameter.grad) is not None and gradient.requires_grad for parameter in parameters):
            raise RuntimeError("ShardedDataParallel cannot average gradients that themselves require a gradient.")
        mask = [parameter.requires_grad for parameter in parameters]
        if mask != self._trainable_mask and self._warn_on_trainable_params_changed:
            _logger.warning("ShardedDataParallel noticed that the set of trainable parameters has changed.")
        self._trainable_mask = mask


def _warn_of_max_norm(model: nn.Module) -> None:
    if any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm for layer in model.modules()):
        warnings.warn(
            "An embedding with max_norm changes, in place, the rows that each rank looks up. As in fairscale, a step "
            "keeps only the owner's changes, so training differs from that in one process. Limit the rows after each "
            "step instead, with `weight.data.renorm_(2, 0, max_norm)`.",
            stacklevel=4,
        )


def _sharding_from_environment() -> bool:
    text = os.environ.get(_VARIABLE, "")
    word = text.strip().lower()
    if word not in (*_YES, *_NO):
        raise ValueError(f"{_VARIABLE} must be 1 or 0, not {text!r}.")
    return word in _YES


def _as_list(optimizers: OSS | Sequence[OSS]) -> list[OSS]:
    """The OSS optimizers among the wrapper's arguments, taken out of any AdaScale."""
    given = list(optimizers) if isinstance(optimizers, Sequence) else [optimizers]
    listed: list[Any] = [item._optimizer if isinstance(item, AdaScale) else item for item in given]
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
    """The tensors in a model's output, which may be nested in any kind of mapping."""
    if isinstance(output, torch.Tensor):
        yield output
    elif isinstance(output, list | tuple):
        for item in output:
            yield from _tensors_in(item)
    elif isinstance(output, Mapping):
        yield from _tensors_in(list(output.values()))
    elif dataclasses.is_dataclass(output):
        yield from _tensors_in([getattr(output, field.name, None) for field in dataclasses.fields(output)])
