"""The state of a FullyShardedDataParallel wrapper, and its behaviour as a module around another."""

import contextlib
import enum
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from compat._collectives import current_accelerator
from compat._torch.modules import ModuleOverrides
from compat.checkpoint.layouts.fsdp import shard_padding
from compat.checkpoint.layouts.names import FSDP_CHILD, unwrapped
from compat.nn.data_parallel._fsdp import reuse
from compat.nn.data_parallel._fsdp.engine import Engine
from compat.nn.data_parallel._fsdp.groups import Groups
from compat.nn.data_parallel._fsdp.shards import Shard
from compat.nn.data_parallel._fsdp.weights import whole_parameters
from compat.nn.misc.flatten_params_wrapper import FlattenParamsWrapper


class TrainingState(enum.Enum):
    """What a wrapper is doing. torch runs the backward pass, so a wrapper is IDLE during it."""

    IDLE = enum.auto()
    FORWARD = enum.auto()
    BACKWARD_PRE = enum.auto()
    BACKWARD_POST = enum.auto()
    SUMMON_FULL_PARAMS = enum.auto()


class WrapperBase(ModuleOverrides):
    """A wrapper's settings, and what it passes on to the module inside."""

    _fsdp_wrapped_module: FlattenParamsWrapper
    _groups: Groups
    _engine: Engine
    flatten_parameters: bool
    mixed_precision: bool
    fp32_reduce_scatter: bool
    reshard_after_forward: bool
    disable_reshard_on_root: bool
    move_params_to_cpu: bool
    no_broadcast_optim_state: bool
    state_dict_on_rank_0_only: bool

    def __init__(self) -> None:
        super().__init__()
        self.training_state = TrainingState.IDLE
        self._is_local = False  # state dicts hold shards
        self._loading = contextlib.ExitStack()  # keeps parameters open while torch loads the modules below
        self._offloaded_from: torch.device | None = None  # the accelerator to which the model was last moved
        # None: follow the parameters
        self._compute_dtype: torch.dtype | None = None
        self._buffer_dtype: torch.dtype | None = None
        self._compute_device: torch.device | None = None
        self._state_dict_device: torch.device | None = None

    @property
    def module(self) -> FlattenParamsWrapper:
        """The flattening wrapper. Its own `module` is the one that was wrapped."""
        return self._fsdp_wrapped_module

    @property
    def process_group(self) -> Any:
        """The group over which parameters are sharded."""
        return self._groups.given

    @process_group.setter
    def process_group(self, group: Any) -> None:
        groups = Groups(group)
        if (groups.rank, groups.size, groups.replicas) != (self.rank, self.world_size, self._groups.replicas):
            raise ValueError(
                f"the parameters are cut for rank {self.rank} of {self.world_size}, so the group must match"
            )
        self._groups = groups

    @property
    def process_group_reduce_scatter(self) -> Any:
        return self._groups.reduce_scatter or self._groups.given

    @process_group_reduce_scatter.setter
    def process_group_reduce_scatter(self, group: Any) -> None:
        self._groups.reduce_over(group)

    @property
    def rank(self) -> int:
        return self._groups.rank

    @property
    def world_size(self) -> int:
        return self._groups.size

    @property
    def params(self) -> list[nn.Parameter]:
        """The shards that this wrapper gathers."""
        return [shard.parameter for shard in self._engine.shards]

    @property
    def numel_padded_per_param(self) -> list[int]:
        """How many elements of each of this rank's shards are padding. The name is fairscale's."""
        return [shard_padding(shard.numel, self.world_size, self.rank) for shard in self._own_shards]

    @property
    def has_full_params(self) -> bool:
        return self._engine.is_gathered or self.training_state is TrainingState.SUMMON_FULL_PARAMS

    @property
    def compute_dtype(self) -> torch.dtype:
        if self._compute_dtype is not None:
            return self._compute_dtype
        if self.mixed_precision:
            return torch.float16
        return self.params[0].dtype if self.params else torch.float32

    @compute_dtype.setter
    def compute_dtype(self, dtype: torch.dtype | None) -> None:
        self._compute_dtype = dtype

    @property
    def buffer_dtype(self) -> torch.dtype:
        return self._buffer_dtype or self.compute_dtype

    @buffer_dtype.setter
    def buffer_dtype(self, dtype: torch.dtype | None) -> None:
        self._buffer_dtype = dtype

    @property
    def compute_device(self) -> torch.device:
        """The device that the module runs on: the one that was given, or else the one that the model shows."""
        if self._compute_device is not None and self._compute_device.index is None:
            accelerator = current_accelerator()
            return accelerator if accelerator.type == self._compute_device.type else self._compute_device
        if self._compute_device is not None:
            return self._compute_device
        if not self.params:
            inner = (module for module in self.module.modules() if isinstance(module, WrapperBase) and module.params)
            if (first := next(inner, None)) is not None:
                return first.compute_device
        if self.move_params_to_cpu:
            return self._offloaded_from or current_accelerator()
        return self.params[0].device if self.params else next(self.buffers(), torch.empty(0)).device

    @compute_device.setter
    def compute_device(self, device: torch.device | str | int | None) -> None:
        given = None if device is None else torch.device(device)
        self._compute_device = torch.device("cpu") if given is not None and given.type == "cpu" else given

    @property
    def state_dict_device(self) -> torch.device:
        return self._state_dict_device or self.compute_device

    @state_dict_device.setter
    def state_dict_device(self, device: torch.device | str | int | None) -> None:
        self._state_dict_device = None if device is None else torch.device(device)

    @property
    def _is_root(self) -> bool | None:
        """Whether this is the outermost wrapper, or None before that is known. Frameworks read and assign it."""
        return self._engine.is_root

    @_is_root.setter
    def _is_root(self, is_root: bool | None) -> None:
        self._engine.is_root = is_root

    @property
    def _own_shards(self) -> list[Shard]:
        return [shard for shard in self._engine.shards if not shard.is_borrowed]

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == FSDP_CHILD or name.startswith("__"):
                raise
            return getattr(self._fsdp_wrapped_module, name)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]

    def __getstate__(self) -> dict[str, Any]:
        self._recover()
        self._engine.hide()
        return {**vars(self), "_loading": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Wrappers that were pickled by an earlier release lack `_offloaded_from`.
        super().__setstate__({"_offloaded_from": None, **state, "_loading": contextlib.ExitStack()})
        for shard in self._own_shards:
            shard.mark(self._groups)  # a copy of a plain parameter has lost its attributes

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """The shards. As in fairscale, names show the wrappers only while this one's parameters are flat."""
        self._engine.recover()
        is_flat = self.flatten_parameters and self.training_state is not TrainingState.SUMMON_FULL_PARAMS
        for name, parameter in super().named_parameters(*args, **kwargs):
            yield name if is_flat else unwrapped(name), parameter

    def assert_state(self, state: TrainingState | Sequence[TrainingState]) -> None:
        """Raise a ValueError unless the wrapper is in one of these states."""
        allowed = [state] if isinstance(state, TrainingState) else state
        if self.training_state not in allowed:
            names = " or ".join(option.name for option in allowed)
            raise ValueError(
                f"this call needs the wrapper to be in state {names}, and it is in {self.training_state.name}"
            )

    @contextlib.contextmanager
    def _converting(self) -> Iterator[None]:
        """A context around a cast or a move, after which the shards are marked and offloaded again."""
        self.assert_state(TrainingState.IDLE)
        self._reshard()
        dtypes = [parameter.dtype for parameter in self.params]
        yield
        for shard in self._engine.shards:
            shard.parameter = shard.registered()  # to_empty() makes new parameters
            shard.mark(self._groups)
        self._offload()
        if not self.mixed_precision and dtypes != [parameter.dtype for parameter in self.params]:
            self._compute_dtype = None

    def _offload(self) -> None:
        """Take offloaded shards back to the CPU at once, because an optimizer loads its state to their device."""
        for shard in self._engine.shards:
            parameter = shard.parameter
            if self.move_params_to_cpu and parameter.device.type not in ("cpu", "meta"):
                self._offloaded_from = parameter.device
                parameter.data = parameter.data.cpu()
                if parameter.grad is not None:
                    parameter.grad.data = parameter.grad.data.cpu()
            shard.hide()
        if self.move_params_to_cpu:
            self._select_device()  # no parameter shows it any longer

    def _select_device(self) -> None:
        """Make the compute device the current one, as torch's device meshes do. Many scripts never select it.

        It stays selected, because `fully_shard` works on the current device's streams until a backward pass ends.
        """
        if self._engine.shards and not self._groups.is_alone and (device := self.compute_device).type != "cpu":
            current = current_accelerator()
            if device.type == current.type and device != current:
                torch.accelerator.set_device_index(device.index)

    def _recover(self) -> None:
        """Give the model its shards back, if a load or a backward pass raised."""
        self._loading.close()
        self._engine.recover()

    def _reshard(self) -> None:
        """Drop the gathered parameters, so that the next forward pass sees what is written to the shards."""
        self._recover()
        self._engine.release()

    @contextlib.contextmanager
    def _summoned(self, *, write_back: bool) -> Iterator[None]:
        """A context in which this wrapper's own parameters are whole. Every rank must enter it."""
        self.assert_state(TrainingState.IDLE)
        self._recover()
        reuse.end_round(self._groups, self.compute_device)
        if write_back:
            self._engine.release()
        with whole_parameters(self._engine.shards, self._groups, gather_to=self.compute_device, write_back=write_back):
            self.training_state = TrainingState.SUMMON_FULL_PARAMS
            try:
                yield
            finally:
                self.training_state = TrainingState.IDLE


def named_wrappers(model: nn.Module) -> list[tuple[str, Any]]:
    """The wrappers in a model, parents first, with their paths in the plain model."""
    return [(unwrapped(path), module) for path, module in model.named_modules() if isinstance(module, WrapperBase)]
