"""fairscale's sharded optimizer, on torch's ZeroRedundancyOptimizer."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import SGD, Optimizer

from compat import _collectives
from compat._imports import mirror_fairscale
from compat._torch.optim import ZeroOverrides, load_state_dict_hooks
from compat.checkpoint.layouts.oss import partition
from compat.internal.containers import apply_to_tensors
from compat.optim import _clipping, _construction, _loading
from compat.optim._consolidation import ALL_RANKS, Consolidation
from compat.optim._sharing import Sharing

__all__ = ["OSS"]

mirror_fairscale(__name__)


class OSS(ZeroOverrides, ZeroRedundancyOptimizer):
    """Shards an optimizer's state: each parameter is updated by one rank, which then sends it to the others.

    `optim` is called with this rank's groups and with `default`, and the result is `self.optim`. The gradients must be
    averaged before a step, by DistributedDataParallel or ShardedDataParallel for example.

    Every rank of `group` must call `step`, `clip_grad_norm`, `consolidate_state_dict` and `add_param_group`.
    """

    optim: Optimizer

    def __init__(
        self,
        params: Iterable[Any],
        optim: Callable[..., Optimizer] = SGD,
        group: Any = None,
        broadcast_buffer_size: int = -1,
        broadcast_fp16: bool = False,
        force_broadcast_object: bool = False,
        **default: Any,
    ) -> None:
        if dist.get_rank(group) < 0:
            raise ValueError(f"Rank {dist.get_rank()} is not in `group`. Build OSS only on the ranks of its group.")
        self.group = dist.group.WORLD if group is None else group
        self.backend = dist.get_backend(self.group)
        self.broadcast_fp16 = broadcast_fp16
        self.force_broadcast_object = force_broadcast_object
        self._factory = optim
        self._owners: dict[torch.Tensor, int] = {}
        self._consolidation = Consolidation()
        self._sharing = Sharing()
        super().__init__(_construction.as_groups(params), optim, self.group, False, False, **default)  # type: ignore[arg-type]

    def partition_parameters(self) -> list[list[dict[str, Any]]]:
        """For each rank, the groups with the parameters that it updates. A parameter never changes its rank."""
        self._assign_new_parameters()
        shares: list[list[dict[str, Any]]] = [[] for _ in range(self.world_size)]
        for group in self.param_groups:
            owners = [self._owners[parameter] for parameter in group["params"]]
            for rank, groups_of_rank in enumerate(shares):
                groups_of_rank.append(_construction.share_of(group, [owner == rank for owner in owners]))
        return shares

    def refresh_trainable(self) -> None:
        """Notice freezing, unfreezing and a move to another device. Each step does that anyway."""
        self._note_device(self._device)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, and hand its parameters out to the ranks."""
        super().add_param_group(param_group)
        if self.initialized:
            self._copy_settings(self.optim.param_groups[-1:], self.param_groups[-1:])

    @torch.no_grad()
    def clip_grad_norm(
        self,
        max_norm: float,
        norm_type: float = 2.0,
        filter_params_fn: Callable[[list[torch.Tensor]], Iterable[torch.Tensor]] | None = None,
    ) -> torch.Tensor:
        """Scale the gradients so that their joint norm is at most `max_norm`, and return the norm that they had.

        `filter_params_fn` is for model parallelism. It picks the parameters that count on this rank, and the norm is
        then taken over all ranks of the job instead of the optimizer's group.
        """
        if not float(norm_type) > 0:
            raise ValueError(f"norm_type must be positive, not {norm_type!r}")
        counted: Iterable[torch.Tensor] = [p for p in self._owned()[self.rank] if p.grad is not None]
        group = self.group
        if filter_params_fn is not None:
            counted, group = filter_params_fn(list(counted)), dist.group.WORLD
        elif self.world_size < dist.get_world_size():
            warnings.warn(
                "clip_grad_norm takes the norm within the optimizer's group, where fairscale added up all ranks. "
                "If the groups hold parts of one model, pass `filter_params_fn=list`.",
                stacklevel=3,
            )
        return _clipping.clip_by_total_norm(
            self._owners, float(max_norm), float(norm_type), counted=counted, device=self._device, group=group
        )

    def consolidate_state_dict(self, recipient_rank: int = 0, *, to: int | None = None) -> None:  # type: ignore[override]
        """Copy the whole state to the CPU of `recipient_rank`, a rank within the group, or of all ranks for -1.

        Ranks may name different recipients, and each of those gets a copy. Earlier recipients keep theirs if the state
        has not changed since. `to` is torch's name for `recipient_rank`.
        """
        self._copy_settings(self.param_groups, self.optim.param_groups)
        with _collectives.sending_from(self._device):
            self._consolidation.run(self.optim, self._owned(), recipient_rank if to is None else to, self.group)

    def state_dict(self, all_ranks: bool = False) -> dict[str, Any]:
        """The last consolidated state, in the layout of a plain optimizer.

        This does not communicate, except with `all_ranks`, which consolidates first and must be called on every rank.
        """
        if all_ranks:
            self.consolidate_state_dict(ALL_RANKS)
        if not self._consolidation.snapshots:
            raise RuntimeError(
                "Optimizer state has not been consolidated on this rank. Call "
                f"`consolidate_state_dict(recipient_rank={self.rank})` on all ranks first, or use -1 for every rank."
            )
        snapshot = self._consolidation.snapshots[0]
        live = self.state, self.param_groups
        try:
            if self._consolidation.is_stale(self.optim):
                warnings.warn(
                    "This state dict is stale: the optimizer has changed since the last `consolidate_state_dict()`. "
                    "Call that on all ranks before each save.",
                    stacklevel=2,
                )
                pairs = zip(self.param_groups, snapshot.settings, strict=False)
                self.param_groups = [{**group, **settings_then} for group, settings_then in pairs]
            parameters = itertools.chain.from_iterable(group["params"] for group in self.param_groups)
            order = [parameter for parameter in parameters if parameter in snapshot.state]
            in_order = {**dict.fromkeys(order), **snapshot.state}
            self.state = defaultdict(dict, {key: _fresh_containers(value) for key, value in in_order.items()})
            return {**Optimizer.state_dict(self), **snapshot.extras}
        finally:
            self.state, self.param_groups = live

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take this rank's share of a whole state dict, saved by any OSS at any world size or by a plain optimizer.

        This does not communicate, and leaves `state_dict` as it is.
        """
        hooks_before, hooks_after = load_state_dict_hooks(self)
        for hook in hooks_before:
            state_dict = dict(state_dict)
            state_dict = hook(self, state_dict) or state_dict
        _loading.load_share(self.optim, self.param_groups, state_dict)
        self._copy_settings(self.optim.param_groups, self.param_groups)
        self._consolidation.note_change()
        for hook in hooks_after:
            hook(self)

    @property
    def _device(self) -> torch.device:
        return next(iter(self._owners)).device

    @property
    def _all_states(self) -> list[Any]:
        """The consolidated copy, under fairscale's name. Frameworks free it by assigning an empty list."""
        return self._consolidation.snapshots

    @_all_states.setter
    def _all_states(self, states: list[Any] | None) -> None:
        if not states:
            self._consolidation.snapshots.clear()

    @staticmethod
    def _copy_settings(sources: list[dict[str, Any]], destinations: list[dict[str, Any]]) -> None:
        """Copy the learning rate and the other settings from group to group."""
        if len(sources) != len(destinations):
            raise RuntimeError(
                "A group was added to `param_groups` or removed from it directly. "
                "Add one with `add_param_group`. To stop training one, freeze its parameters."
            )
        for source, destination in zip(sources, destinations, strict=True):
            # A rank's groups have fewer members, and so fewer names.
            destination.update((key, value) for key, value in source.items() if key not in ("params", "param_names"))

    def _assign_new_parameters(self) -> None:
        """Give each parameter that has no owner yet the rank that fairscale would."""
        owners = partition(_loading.described(self.param_groups), self.world_size)
        for group, ranks in zip(self.param_groups, owners, strict=True):
            for parameter, rank in zip(group["params"], ranks, strict=True):
                self._owners.setdefault(parameter, rank)

    def _owned(self) -> list[list[torch.Tensor]]:
        """For each rank, the parameters that it updates."""
        owned: list[list[torch.Tensor]] = [[] for _ in range(self.world_size)]
        for group in self.param_groups:
            for parameter in group["params"]:
                if (owner := self._owners.get(parameter)) is None:
                    raise RuntimeError("A parameter was put into `param_groups` directly. Use `add_param_group`.")
                owned[owner].append(parameter)
        return owned

    def _build_optimizer(self) -> None:
        self.optim = _construction.build_optimizer(self._factory, self.partition_parameters()[self.rank], self.defaults)
        if type(self.optim).__module__.startswith("torch.optim."):  # others may lack hooks, or have another format
            self.optim.register_load_state_dict_pre_hook(_loading.check_own_share)
        self._copy_settings(self.optim.param_groups, self.param_groups)
        self.defaults = {**getattr(self.optim, "defaults", {}), **self.defaults}  # cyclic schedulers look here

    def _share_parameters(self) -> None:
        """Finish a step, by giving every rank the parameters that the others have updated."""
        self._consolidation.note_change()
        self.refresh_trainable()
        with _collectives.sending_from(self._device):
            self._sharing.run(self._owned(), self.group, as_float16=self.broadcast_fp16)


def _fresh_containers(state: Any) -> Any:
    """The same tensors in new dicts and lists. Callers edit what they get, and that must not reach the snapshot."""
    return apply_to_tensors(lambda tensor: tensor, state)
