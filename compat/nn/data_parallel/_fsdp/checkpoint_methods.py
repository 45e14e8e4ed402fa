"""The checkpoint methods of FullyShardedDataParallel."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from compat._collectives import sending_from
from compat.checkpoint.descriptions.protocol import LiveShard
from compat.checkpoint.layouts.names import FSDP_CHILD, join, unwrapped
from compat.nn.data_parallel._fsdp import optimizer_state, weights
from compat.nn.data_parallel._fsdp.base import TrainingState, WrapperBase, named_wrappers
from compat.nn.data_parallel._fsdp.consolidation import consolidate
from compat.nn.data_parallel._fsdp.errors import NotGatherableError
from compat.nn.data_parallel._fsdp.metadata import describe_shards, wrapper_metadata
from compat.nn.misc._keys import rename_first_flat_key, replace_prefix

_keys_have_wrapper_names = contextvars.ContextVar("keys_have_wrapper_names", default=False)
_NOT_SUMMONED = [state for state in TrainingState if state is not TrainingState.SUMMON_FULL_PARAMS]


@contextlib.contextmanager
def no_pre_load_state_dict_hook() -> Iterator[None]:
    """Load a state dict whose keys still have the wrappers' names in them, as `named_parameters()` gives them."""
    token = _keys_have_wrapper_names.set(True)
    try:
        yield
    finally:
        _keys_have_wrapper_names.reset(token)


class CheckpointMethods(WrapperBase):
    """A wrapper's whole and local state dicts, and its optimizer state.

    Subclasses override `state_dict` to call `local_state_dict`, so the local methods never call the whole ones.
    """

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The plain model's state dict, in full precision. Every rank must call this."""
        if self._is_local:
            return self._shards_state_dict(*args, **kwargs)
        prefix = _prefix(args, kwargs)
        is_summoned = self.training_state is TrainingState.SUMMON_FULL_PARAMS
        with contextlib.nullcontext() if is_summoned else self._summoned(write_back=False):
            state = super().state_dict(*args, **kwargs)
            replace_prefix(state, f"{prefix}{FSDP_CHILD}.", prefix)
            if self.state_dict_on_rank_0_only and not self._groups.is_first:
                for key in [key for key in state if key.startswith(prefix)]:
                    del state[key]
            device = torch.device("cpu") if self.move_params_to_cpu else self.state_dict_device
            own_keys = self._own_keys(prefix)
            for key, value in state.items():
                if key.startswith(prefix) and isinstance(value, torch.Tensor):
                    state[key] = value.to(device, copy=key in own_keys)
        self._widen_buffers(state, prefix)
        return state

    def local_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """This rank's shards and buffers. It does not communicate."""
        self.assert_state(_NOT_SUMMONED)
        with self._locally():
            return self._shards_state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Load the plain model's state dict. Every rank passes all of it, and keeps its own part."""
        if assign:
            raise ValueError("assign=True cannot replace parameters that are sharded. Load without it.")
        flat_paths = [path for path, wrapper in named_wrappers(self) if wrapper.module.flat_param_names]
        flat_keys = [join(path, "flat_param_0") for path in flat_paths]
        weights.check_not_local(state_dict, flat_keys)
        return self._load(state_dict, strict)

    def load_local_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Load what `local_state_dict()` gave on this rank, at the same world size and with the same wrapping."""
        self.assert_state(_NOT_SUMMONED)
        for path, wrapper in named_wrappers(self):
            weights.check_local_shards(state_dict, path, wrapper._own_shards, wrapper._groups)
        with self._locally():
            return self._load(state_dict, strict)

    def local_metadata_dict(self) -> dict[str, Any]:
        """What is needed to merge local state dicts without the model. Save it beside each of them."""
        return {
            "param_metadata": [
                wrapper_metadata(path, wrapper._own_shards, wrapper._groups, expert=wrapper.no_broadcast_optim_state)
                for path, wrapper in named_wrappers(self)
            ],
            "buffer_names": [unwrapped(name) for name, _ in self.named_buffers()],
        }

    @staticmethod
    def consolidate_shard_weights(
        shard_weights: Sequence[Mapping[str, Any]],
        shard_metadata: Sequence[Mapping[str, Any]],
        with_module_buffers: bool = True,
        strict: bool = True,
    ) -> dict[str, torch.Tensor]:
        """Merge the local state dicts of all ranks, given in rank order. Buffers are rank 0's.

        `strict=False` skips shards that are not there, and keeps rank 0's of experts that differ.
        """
        return consolidate(shard_weights, shard_metadata, buffers=with_module_buffers, strict=strict)

    def gather_full_optim_state_dict(self, optim: Any, **ignored: Any) -> dict[str, Any] | None:
        """The optimizer's state for whole parameters on rank 0, and None elsewhere. Every rank must call this."""
        if not self.flatten_parameters:
            raise NotGatherableError("gathered optimizer state needs flatten_parameters=True")
        if ignored.get("recipient_rank") not in (None, 0):
            raise ValueError("gathered optimizer state always goes to rank 0")
        with sending_from(self.compute_device):
            return optimizer_state.gather(optim, self._owners(), list(self.parameters()), self._groups)

    def get_shard_from_optim_state_dict(self, full_optim_state_dict: Mapping[str, Any]) -> dict[str, Any]:
        """This rank's part of gathered optimizer state, from any world size, for `optimizer.load_state_dict`."""
        return optimizer_state.shard(full_optim_state_dict, self._owners(), list(self.parameters()))

    def _live_shards(self, path: str) -> list[LiveShard]:
        self.assert_state(TrainingState.IDLE)
        return describe_shards(path, self, self._own_shards, self._groups, expert=self.no_broadcast_optim_state)

    def _owners(self) -> list[optimizer_state.Owner]:
        """The wrappers that own parameters, parents first, which is the order of gathered optimizer state."""
        self.assert_state(TrainingState.IDLE)
        return [
            optimizer_state.Owner(
                f"the wrapper at {path}" if path else "the outermost wrapper",
                wrapper._own_shards,
                wrapper._groups,
                wrapper.no_broadcast_optim_state,
            )
            for path, wrapper in named_wrappers(self)
            if wrapper._own_shards
        ]

    @contextlib.contextmanager
    def _locally(self) -> Iterator[None]:
        """A context in which all wrappers save and load shards."""
        before = {wrapper: wrapper._is_local for _, wrapper in named_wrappers(self)}
        for wrapper in before:
            wrapper._is_local = True
        try:
            yield
        finally:
            for wrapper, was_local in before.items():
                wrapper._is_local = was_local

    def _shards_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The state dict with this rank's shards in place of the parameters."""
        self._recover()
        state = self.module.flat_state_dict(*args, **kwargs)
        prefix = _prefix(args, kwargs)
        self._widen_buffers(state, prefix)
        if self.move_params_to_cpu:
            for key, value in state.items():
                if key.startswith(prefix) and torch.is_tensor(value):
                    state[key] = value.cpu()
        return state

    def _own_keys(self, prefix: str) -> set[str]:
        """Keys that no inner wrapper has copied yet."""
        named = [
            *self.module.named_parameters(remove_duplicate=False),
            *self.module.named_buffers(remove_duplicate=False),
        ]
        return {prefix + unwrapped(name) for name, _ in named if FSDP_CHILD not in name.split(".")}

    def _widen_buffers(self, state: dict[str, Any], prefix: str) -> None:
        """Save in float32 the buffers that mixed precision has cast."""
        if self.mixed_precision:
            for name, buffer in self.named_buffers(remove_duplicate=False):
                key = prefix + unwrapped(name)
                if key in state and buffer.is_floating_point():
                    state[key] = state[key].float()

    def _load(self, state_dict: Mapping[str, Any], strict: bool) -> Any:
        try:
            return super().load_state_dict(weights.with_versions_for(self, state_dict), strict)
        finally:
            for _, wrapper in reversed(named_wrappers(self)):
                wrapper._loading.close()

    def _before_loading(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Rename this wrapper's keys for its child, and open whole parameters unless the keys hold shards."""
        self.assert_state(_NOT_SUMMONED if self._is_local else TrainingState.IDLE)
        self._reshard()
        if _keys_have_wrapper_names.get():
            for key in [key for key in state_dict if key.startswith(prefix)]:
                state_dict[prefix + unwrapped(key.removeprefix(prefix))] = state_dict.pop(key)
        rename_first_flat_key(state_dict, prefix)
        if self.module.flat_param_names:
            takes_shards = f"{prefix}flat_param_0" in state_dict or (self._is_local and self.world_size > 1)
        else:
            takes_shards = self._is_local
        if not takes_shards:
            opened = weights.whole_parameters(self._engine.shards, self._groups, gather_to=None, write_back=True)
            self._loading.enter_context(opened)
        replace_prefix(state_dict, prefix, f"{prefix}{FSDP_CHILD}.")


def finish_loading(wrapper: WrapperBase, incompatible_keys: Any) -> None:
    """A hook after loading, which cuts the loaded parameters into shards and takes the wrappers out of key lists."""
    wrapper._loading.close()
    for keys in incompatible_keys:
        keys[:] = map(unwrapped, keys)


def _prefix(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    return args[1] if len(args) > 1 else kwargs.get("prefix", "")
