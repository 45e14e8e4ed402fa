"""What gathers a wrapper's units and reduces their gradients: `fully_shard`, or plain autograd on a single rank."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from compat._collectives import current_accelerator
from compat._torch.autograd import is_in_backward
from compat._torch.distributed import expect_new_forward
from compat._torch.dtensor import dtensor_around
from compat._torch.modules import own_parameters
from compat.nn.data_parallel._fsdp.gradient_link import announce_gradient
from compat.nn.data_parallel._fsdp.groups import Groups
from compat.nn.data_parallel._fsdp.reduction import DividingReduceScatter, Divisors
from compat.nn.data_parallel._fsdp.unsynced import UnsyncedGradient

# Runs the model. It takes the whole units and the hooked inputs, and returns the tensors to hook on the way out.
Body = Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor]], Sequence[torch.Tensor]]


@dataclass(frozen=True)
class Settings:
    """What a runtime is built for. It is built again when they change."""

    groups: Groups
    device: torch.device
    compute_dtype: torch.dtype
    reduce_dtype: torch.dtype
    offload: bool
    reshard_after_forward: bool


class LocalRuntime:
    """Plain autograd, for one rank. That has nothing to gather, so it works without torch.distributed."""

    def __init__(self, shards: Sequence[nn.Parameter], settings: Settings, divisors: Divisors) -> None:
        self._shards, self._settings, self._divisors = shards, settings, divisors
        self.is_gathered = False

    def run(self, body: Body, inputs: Sequence[torch.Tensor]) -> None:
        wholes = [shard.to(self._settings.device, self._settings.compute_dtype) for shard in self._shards]
        self.is_gathered = any(whole is not shard for whole, shard in zip(wholes, self._shards, strict=True))
        # A view of a frozen shard would become trainable with it, in the middle of this pass's graph.
        wholes = [whole if whole.requires_grad else whole.detach() for whole in wholes]
        if (divisor := self._divisors.total) != 1:
            wholes = [whole.view_as(whole) for whole in wholes]
            for whole in wholes:
                if whole.grad_fn is not None:
                    whole.register_hook(lambda gradient: None if gradient is None else gradient / divisor)
        body(wholes, inputs)

    def release(self) -> None:
        self.is_gathered = False


class ShardedRuntime:
    """`fully_shard` over a hidden module, whose sharded parameters are aliases of the user's shards.

    The hidden parameters are always trainable, and torch reduces every gradient that it finds on them. The engine sees
    to it that a frozen shard, or a pass under `no_sync()`, leaves none there.
    """

    def __init__(self, gradients: Sequence[UnsyncedGradient], settings: Settings, divisors: Divisors) -> None:
        if settings.device.type != "cpu" and settings.device != current_accelerator():
            raise RuntimeError(
                f"the model is on {settings.device}, and torch gathers on {current_accelerator()}. "
                "Keep all wrappers of a model on one device."
            )
        groups = settings.groups
        shards = [gradient.shard for gradient in gradients]
        self._settings = settings
        self._reshards = settings.reshard_after_forward
        self.mesh = groups.mesh(settings.device)
        module: Any = _Units(shards, groups.size)  # fully_shard gives it more methods
        self.module = module
        fully_shard(
            module,
            mesh=self.mesh,
            reshard_after_forward=settings.reshard_after_forward,
            mp_policy=MixedPrecisionPolicy(settings.compute_dtype, settings.reduce_dtype, cast_forward_inputs=False),
            # torch would pin a copy of the shard, and hand over gradients that are still on their way.
            offload_policy=CPUOffloadPolicy(pin_memory=False) if settings.offload else OffloadPolicy(),
        )
        self.module.set_gradient_divide_factor(1.0)
        self.module.set_force_sum_reduction_for_comms(True)
        self._reduce_scatter = DividingReduceScatter(groups, divisors)
        self.module.set_custom_reduce_scatter(self._reduce_scatter)
        self.module.set_reshard_after_backward(settings.reshard_after_forward)
        self._is_done_with_wholes = False
        pairs = zip(self.module.named_parameters(), shards, strict=True)
        aliases = {name: dtensor_around(shard.detach().view(-1), unit) for (name, unit), shard in pairs}
        self.module.load_state_dict(aliases, assign=True)
        self._units = list(self.module.parameters())
        for unit, gradient in zip(self._units, gradients, strict=True):
            # torch skips the reduce-scatter in a shard group of one, and with it the division.
            late_divisors = divisors if groups.size == 1 else None
            unit.register_post_accumulate_grad_hook(functools.partial(_hand_over, gradient, late_divisors))

    @property
    def is_gathered(self) -> bool:
        return bool(self._units) and not isinstance(own_parameters(self.module)["0"], DTensor)

    @property
    def reshards_after_forward(self) -> bool:
        return bool(self._units) and self._settings.reshard_after_forward

    def run(self, body: Body, inputs: Sequence[torch.Tensor]) -> None:
        if is_in_backward() and not self.is_gathered:
            expect_new_forward(self.module)  # a recomputation, perhaps after the backward of a later forward pass
        self.module(body, *inputs)
        self._set_resharding(self._settings.reshard_after_forward)

    def set_done_with_wholes(self, is_done: bool) -> None:
        """Let torch free units that stay gathered, when the backward pass next leaves the module.

        It leaves once for each call, so freeing them any earlier would make it gather once for each call too.
        """
        if is_done != self._is_done_with_wholes and not self._settings.reshard_after_forward:
            self._is_done_with_wholes = is_done
            self.module.set_reshard_after_backward(is_done, recurse=False)

    def reduce_alone(self, unsynced: UnsyncedGradient) -> None:
        """Average a waiting gradient that no backward pass has handed to torch."""
        settings, shard = self._settings, unsynced.shard
        whole = torch.zeros(settings.groups.size * shard.numel(), dtype=settings.reduce_dtype, device=settings.device)
        unsynced.move_into(whole)
        reduced = whole.new_empty(shard.numel())
        self._reduce_scatter(reduced, whole)
        if settings.groups.replicate is not None:
            dist.all_reduce(reduced, group=settings.groups.replicate)
        _deliver(unsynced, reduced.to(shard))

    def stay_gathered(self) -> None:
        """Do not reshard at the end of the forward pass that is running."""
        self._set_resharding(False)

    def release(self) -> None:
        self.module.reshard()

    def _set_resharding(self, reshards: bool) -> None:
        """Tell torch whether to reshard after a forward pass, which costs a walk over its state."""
        if reshards != self._reshards:
            self._reshards = reshards
            self.module.set_reshard_after_forward(reshards, recurse=False)


def connect(runtimes: Sequence[ShardedRuntime]) -> None:
    """Let runtimes share streams and prefetch for each other.

    torch does that for the modules below the first one that runs. An empty root, run once, allows any order of calls.

    torch reduces a module's gradients when the backward pass reaches its inputs. If those need no gradient, it does so
    at the end, in the order of the root's children. Reversed, that is the order of a rank whose inputs need one.
    """
    if not any(runtime.reshards_after_forward for runtime in runtimes):
        # Nothing needs prefetching. torch would go by this rank's earlier calls, of which others may have made fewer.
        for runtime in runtimes:
            runtime.module.set_modules_to_backward_prefetch([runtime.module])
    root = _Root(runtime.module for runtime in reversed(runtimes))
    fully_shard(root, mesh=runtimes[0].mesh)
    root(None)  # before 2.13, torch fails on an accelerator if a root has no argument


class _Root(nn.Module):
    """The parent that torch needs above all hidden modules. It computes nothing."""

    def __init__(self, members: Iterable[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, _: None) -> None:
        pass


class _Units(nn.Module):
    """The hidden module: a flat parameter for each unit, and a forward pass that hands them to the engine."""

    def __init__(self, shards: Sequence[nn.Parameter], world_size: int) -> None:
        super().__init__()
        for index, shard in enumerate(shards):
            whole = torch.empty(shard.numel() * world_size, dtype=shard.dtype, device="meta")
            self.register_parameter(str(index), nn.Parameter(whole))

    def forward(self, body: Body, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        return body(list(self.parameters()), inputs)


@torch.no_grad()
def _hand_over(unsynced: UnsyncedGradient, divisors: Divisors | None, unit: Any) -> None:
    """Move a reduced gradient from the hidden parameter to the one that the optimizer holds."""
    reduced = unit.grad.to_local()
    unit.grad = None
    if divisors is not None:
        reduced.div_(divisors.total)
    _deliver(unsynced, reduced)


def _deliver(unsynced: UnsyncedGradient, reduced: torch.Tensor) -> None:
    unsynced.add_to_shard(reduced.view_as(unsynced.shard).detach())
    announce_gradient(unsynced.shard)
