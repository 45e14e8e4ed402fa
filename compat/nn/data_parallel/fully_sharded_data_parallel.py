"""fairscale's FullyShardedDataParallel, running on torch's `fully_shard`."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from compat._collectives import CPU, sending_from
from compat._imports import mirror_fairscale
from compat._tables.arguments import takes_older_arguments
from compat._torch.autograd import is_in_backward
from compat._torch.distributed import ranks_averaging
from compat._torch.modules import is_batch_norm, never_compiled
from compat.nn.data_parallel._fsdp import placement
from compat.nn.data_parallel._fsdp.base import TrainingState
from compat.nn.data_parallel._fsdp.boundary import cast_floats
from compat.nn.data_parallel._fsdp.checkpoint_methods import (
    CheckpointMethods,
    finish_loading,
    no_pre_load_state_dict_hook,
)
from compat.nn.data_parallel._fsdp.engine import Engine, outside_inference_mode
from compat.nn.data_parallel._fsdp.engine_tree import prepare
from compat.nn.data_parallel._fsdp.groups import GroupOfOne, Groups
from compat.nn.data_parallel._fsdp.optimizer_check import watch_optimizers
from compat.nn.data_parallel._fsdp.reduction import Divisors
from compat.nn.data_parallel._fsdp.shards import shard_module, unclaimed_parameters, warn_of_late_parameters
from compat.nn.wrap.auto_wrap import auto_wrap, config_auto_wrap_policy, enable_wrap
from compat.optim._clipping import clip_by_total_norm

__all__ = [
    "FullyShardedDataParallel",
    "TrainingState",
    "auto_wrap_bn",
    "get_fsdp_instances",
    "no_pre_load_state_dict_hook",
]


class FullyShardedDataParallel(CheckpointMethods):
    """Shards a module's parameters, gradients and optimizer state over the ranks.

    `parameters()` gives each rank plain 1-D shards under fairscale's names, so build the optimizer after wrapping.
    Wrap inner modules first to have only one of them whole at a time. Every rank must run the same passes.

    `process_group=(shard_group, replicate_group)` shards within the first group and replicates across the second.
    `sync_module_states=True` starts every rank from the first rank's parameters and buffers. The other arguments are
    fairscale's, and `migration_guide/fsdp.md` says what became of each.
    """

    @takes_older_arguments("FullyShardedDataParallel")
    def __init__(
        self,
        module: nn.Module,
        process_group: Any = None,
        process_group_reduce_scatter: Any = "reduce_scatter",
        reshard_after_forward: bool = True,
        disable_reshard_on_root: bool = True,
        mixed_precision: bool = False,
        fp32_reduce_scatter: bool = False,
        flatten_parameters: bool = True,
        move_params_to_cpu: bool = False,
        compute_dtype: torch.dtype | None = None,
        buffer_dtype: torch.dtype | None = None,
        move_grads_to_cpu: bool | None = None,
        bucket_cap_mb: int = 25,
        compute_device: torch.device | None = None,
        no_broadcast_optim_state: bool | None = False,
        state_dict_device: torch.device | None = None,
        clear_autocast_cache: bool = False,
        force_input_to_fp32: bool = False,
        verbose: bool = False,
        cpu_offload: bool = False,
        state_dict_on_rank_0_only: bool = False,
        gradient_predivide_factor: float | None = None,
        allow_reset_parameters: bool = False,
        *,
        sync_module_states: bool = False,
    ) -> None:
        super().__init__()
        self.reshard_after_forward = reshard_after_forward
        self.disable_reshard_on_root = disable_reshard_on_root
        self.mixed_precision = mixed_precision
        self.fp32_reduce_scatter = fp32_reduce_scatter
        self.flatten_parameters = flatten_parameters
        self.move_params_to_cpu = move_params_to_cpu or cpu_offload
        self.move_grads_to_cpu = self.move_params_to_cpu if move_grads_to_cpu is None else move_grads_to_cpu
        self.compute_dtype = compute_dtype
        self.buffer_dtype = buffer_dtype
        self.compute_device = compute_device
        self.state_dict_device = state_dict_device
        self.bucket_cap_mb = bucket_cap_mb
        self.no_broadcast_optim_state = bool(no_broadcast_optim_state)
        self.clear_autocast_cache = clear_autocast_cache
        self.force_input_to_fp32 = force_input_to_fp32
        self.verbose = verbose
        self.state_dict_on_rank_0_only = state_dict_on_rank_0_only
        self.allow_reset_parameters = allow_reset_parameters
        self._check_options(unclaimed_parameters(module))

        with sending_from(self._device_before_wrapping(module)):
            self._groups = groups = Groups(process_group)
            groups.reduce_over(process_group_reduce_scatter)
            self._fsdp_wrapped_module, shards = shard_module(
                module, groups, flatten=flatten_parameters, from_first_rank=sync_module_states
            )
        self._engine = Engine(shards, Divisors.averaging(groups.size * groups.replicas, gradient_predivide_factor))
        self._offload()
        self.register_load_state_dict_post_hook(finish_loading)
        watch_optimizers()
        for inner in get_fsdp_instances(module):
            inner.no_broadcast_optim_state |= inner._groups.is_alone and not groups.is_alone
        if sync_module_states:
            with sending_from(self.compute_device):
                self._sync_module_states()

    @property
    def cpu_offload(self) -> bool:
        return self.move_params_to_cpu

    @property
    def gradient_predivide_factor(self) -> float:
        return self._engine.divisors.before

    @gradient_predivide_factor.setter
    def gradient_predivide_factor(self, factor: float) -> None:
        self._engine.divisors.before = factor

    @property
    def gradient_postdivide_factor(self) -> float:
        return self._engine.divisors.after

    @gradient_postdivide_factor.setter
    def gradient_postdivide_factor(self, factor: float) -> None:
        self._engine.divisors.after = factor

    @property
    def params_with_grad(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.grad is not None]

    @never_compiled
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.training_state is TrainingState.SUMMON_FULL_PARAMS:
            return self._forward_while_summoned(args, kwargs)
        self._prepare()
        args, kwargs = self._cast_inputs((args, kwargs))
        state_before, self.training_state = self.training_state, TrainingState.FORWARD
        try:
            return self._engine.run(self.module, args, kwargs)
        finally:
            self.training_state = state_before
            if self.clear_autocast_cache:
                torch.clear_autocast_cache()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate whole gradients on each rank. The first backward pass after the context reduces them."""
        self._require_root("no_sync")
        before = {wrapper._engine: wrapper._engine.syncs for wrapper in get_fsdp_instances(self)}
        for engine in before:
            engine.syncs = False
        try:
            yield
        finally:
            for engine, syncs in before.items():
                engine.syncs = syncs

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clip by the norm of the whole model's gradient, and return that norm. Every rank must call this."""
        self._require_root("clip_grad_norm_")
        wrappers = get_fsdp_instances(self)
        if any(wrapper._groups.grid != self._groups.grid for wrapper in wrappers):
            raise NotImplementedError("clip_grad_norm_ needs all wrappers on the same ranks. Clip by value instead.")
        if any(wrapper._engine.has_unsynced_gradients() for wrapper in wrappers):
            raise RuntimeError("the gradients are not reduced yet. Run the last backward pass outside no_sync().")
        shards = list(self.parameters())
        device = CPU if self.move_grads_to_cpu else self.compute_device
        group = None if self.world_size == 1 else self._groups.connected()  # replicas hold equal gradients
        with sending_from(self.compute_device):
            return clip_by_total_norm(
                shards, float(max_norm), float(norm_type), counted=shards, device=device, group=group
            )

    @contextlib.contextmanager
    def summon_full_params(self, recurse: bool = True, volatile: bool = False) -> Iterator[None]:
        """Give the model whole parameters, and buffers, in full precision. Every rank must call this.

        At the end each rank keeps its own part of any changes, unless `volatile` is set.
        """
        holders = placement.survey(self)
        with contextlib.ExitStack() as stack:
            for wrapper in holders if recurse else [self]:
                stack.enter_context(wrapper._summoned(write_back=not volatile))
                stack.enter_context(placement.full_precision_buffers(wrapper, holders[wrapper]))
            yield

    def apply(self, fn: Callable[[nn.Module], None]) -> "FullyShardedDataParallel":
        """`Module.apply` with whole parameters, one wrapper at a time. Every rank must call this."""
        with self._summoned(write_back=True):
            return super().apply(fn)

    def reset_parameters(self) -> None:
        """Call the wrapped module's `reset_parameters` on whole parameters. Every rank must call this."""
        if not self.allow_reset_parameters:
            raise RuntimeError("reset_parameters() on a wrapped module needs allow_reset_parameters=True")
        is_summoned = self.training_state is TrainingState.SUMMON_FULL_PARAMS
        with contextlib.nullcontext() if is_summoned else self.summon_full_params():
            self.module.reset_parameters()

    def set_gradient_divide_factors(self, pre: float, post: float, recursive: bool) -> None:
        """Set what gradients are divided by, before and after they are summed over the ranks."""
        self.assert_state(TrainingState.IDLE)
        for wrapper in get_fsdp_instances(self) if recursive else [self]:
            wrapper.gradient_predivide_factor, wrapper.gradient_postdivide_factor = pre, post

    def append_shared_param(self, p: nn.Parameter) -> None:
        """Confirm that this module uses a parameter of another unflattened wrapper. The constructor finds such ties."""
        if not any(p is parameter for parameter in self.params):
            raise ValueError(
                "this parameter was not in the module when it was wrapped. "
                "Tie it first, and wrap both modules with flatten_parameters=False."
            )

    def non_shared_params(self) -> list[nn.Parameter]:
        """The shards that this wrapper owns."""
        return [shard.parameter for shard in self._own_shards]

    def extra_repr(self) -> str:
        names = ["world_size", "flatten_parameters", "mixed_precision"]
        if self.verbose:
            names += ["rank", "reshard_after_forward", "compute_dtype", "buffer_dtype", "fp32_reduce_scatter"]
            names += ["compute_device", "move_params_to_cpu", "clear_autocast_cache", "force_input_to_fp32"]
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _lazy_init(self) -> None:
        """Decide whether this is the outermost wrapper. Frameworks call this, and `_reset_lazy_init`."""
        self._claim(get_fsdp_instances(self))

    def _reset_lazy_init(self) -> None:
        self._is_root = None
        self._reshard()

    def _claim(self, wrappers: Iterable["FullyShardedDataParallel"]) -> None:
        """Make this the root of these wrappers, unless it is known to be inside another."""
        if self._is_root is not False:
            for wrapper in wrappers:
                if wrapper._is_root is not (wrapper is self):
                    wrapper._is_root = wrapper is self

    def _prepare(self) -> None:
        """Before a call from outside, bring this wrapper and those inside it up to date with the script's changes."""
        tree = self._engine.tree
        if tree is not None and (is_in_backward() or tree.depth > 0):
            return
        holders = placement.survey(self)
        self._claim(holders)
        for wrapper in holders:
            if not wrapper._groups.is_alone and len(ranks_averaging(wrapper.params)) > 1:
                raise RuntimeError(
                    "FullyShardedDataParallel is inside a DistributedDataParallel, which cannot average shards. Remove "
                    "the outer wrapper: transformers 4.30 adds one by mistake. For replicas, pass "
                    "process_group=(shard_group, replicate_group)."
                )
        running = [wrapper for wrapper in holders if wrapper.training_state is not TrainingState.SUMMON_FULL_PARAMS]
        with outside_inference_mode():
            for wrapper in running:
                wrapper._recover()
                wrapper._select_device()
            if tree is None and len(running) == len(holders) and not self._groups.is_alone:
                warn_of_late_parameters(self)
            settings = {wrapper._engine: placement.settings_of(wrapper) for wrapper in running}
            prepare(settings)
            for wrapper in running:
                placement.cast_buffers(wrapper, holders[wrapper], settings[wrapper._engine].device)

    def _cast_inputs(self, inputs: Any) -> Any:
        """Cast as fairscale does, which knows only float16, whatever `compute_dtype` is.

        Without autocast that would hand a layer a dtype that it refuses, so there bfloat16 counts as well.
        """
        if not (self._is_root if self.mixed_precision else self.force_input_to_fp32):
            return inputs
        knows_bfloat16 = not torch.is_autocast_enabled(self.compute_device.type)
        if self.mixed_precision:
            is_bfloat16 = knows_bfloat16 and self.compute_dtype == torch.bfloat16
            return cast_floats(inputs, [torch.float32], torch.bfloat16 if is_bfloat16 else torch.float16)
        narrow = [torch.float16, torch.bfloat16] if knows_bfloat16 else [torch.float16]
        return cast_floats(inputs, narrow, torch.float32)

    def _forward_while_summoned(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self.params):
            raise ValueError("gradients cannot reach the shards from inside summon_full_params(). Use torch.no_grad().")
        return self.module(*args, **kwargs)

    def _require_root(self, method: str) -> None:
        self.assert_state(TrainingState.IDLE)
        self._lazy_init()
        if not self._is_root:
            raise RuntimeError(f"{method}() must be called on the outermost wrapper, the root")

    def _device_before_wrapping(self, module: nn.Module) -> torch.device:
        """The accelerator that this wrapper will use, if the arguments or the module show it, and otherwise the CPU."""
        if self._compute_device is not None:
            return self.compute_device
        shown = [wrapper.compute_device for wrapper in get_fsdp_instances(module)]
        shown += (parameter.device for parameter in module.parameters())
        return next((device for device in shown if device.type not in ("cpu", "meta")), CPU)

    def _check_options(self, parameters: list[nn.Parameter]) -> None:
        """Refuse arguments that contradict each other, or that do not suit the parameters to be sharded."""
        if self.fp32_reduce_scatter and not self.mixed_precision:
            raise ValueError("fp32_reduce_scatter requires mixed_precision=True")
        if bool(self.move_grads_to_cpu) != bool(self.move_params_to_cpu):
            raise ValueError(
                "move_grads_to_cpu cannot differ from move_params_to_cpu, because torch keeps a gradient with its "
                "parameter. Pass move_params_to_cpu alone."
            )
        for parameter in parameters:
            if not parameter.is_floating_point():
                raise ValueError(f"a parameter of dtype {parameter.dtype} cannot be sharded. Make it a buffer.")
            if self.mixed_precision and parameter.dtype != torch.float32:
                raise ValueError(f"mixed_precision=True needs float32 parameters, and found {parameter.dtype}")

    def _sync_module_states(self) -> None:
        """Make buffers and replicas agree. Within a shard group, parameters were copied before they were cut."""
        for wrapper, holders in placement.survey(self).items():
            buffers: list[torch.Tensor] = []
            for module in holders:
                buffers += module.buffers(recurse=False)
            wrapper._reshard()
            wrapper._groups.copy_from_first_rank(buffers)
            wrapper._groups.copy_from_first_replica([*wrapper.non_shared_params(), *buffers])


def get_fsdp_instances(mod: nn.Module, skip_empty: bool = False) -> list[FullyShardedDataParallel]:
    """The wrappers in a model, parents first. `skip_empty` leaves out those that own no parameter."""
    wrappers = [module for module in mod.modules() if isinstance(module, FullyShardedDataParallel)]
    return [wrapper for wrapper in wrappers if wrapper._own_shards] if skip_empty else wrappers


def auto_wrap_bn(
    module: nn.Module,
    single_rank_pg: bool = False,
    process_group: Any = None,
    fsdp_config: dict[str, Any] | None = None,
    wrap_it: bool = True,
    assert_on_collision: bool = True,
) -> nn.Module:
    """Give each batch norm a wrapper of its own, which keeps it in float32 inside a mixed-precision model.

    With `single_rank_pg`, each rank trains its own batch norms. Without `wrap_it`, they are only marked for
    `config_auto_wrap_policy`.
    """
    if fsdp_config is None:
        fsdp_config = {
            "process_group": GroupOfOne() if single_rank_pg else process_group,
            "mixed_precision": False,
            "flatten_parameters": False,
            "reshard_after_forward": False,
            "bucket_cap_mb": 0,
            "force_input_to_fp32": False,
        }
    for name, layer in module.named_modules():
        if is_batch_norm(layer):
            if assert_on_collision and hasattr(layer, "wrapper_config"):
                raise AssertionError(f"{name} has a wrapper_config already. assert_on_collision=False replaces it.")
            layer.wrapper_config = fsdp_config
    with (
        enable_wrap(config_auto_wrap_policy, wrapper_cls=FullyShardedDataParallel)
        if wrap_it
        else contextlib.ExitStack()
    ):
        return auto_wrap(module)


mirror_fairscale(__name__)
