"""The wrappers that run together: when their runtimes are rebuilt, and when they gather again."""

from typing import cast

import torch

from compat._torch.autograd import call_after_backward, is_in_backward
from compat.nn.data_parallel._fsdp import reuse
from compat.nn.data_parallel._fsdp.engine import Engine
from compat.nn.data_parallel._fsdp.runtime import Settings, ShardedRuntime, connect

Members = dict[Engine, Settings]  # a wrapper that is called from outside, and then all those inside it


class EngineTree:
    """The engines of a wrapper and of those inside it. They share a backward pass, and are rebuilt together."""

    def __init__(self, members: Members) -> None:
        self.depth = 0  # of forward passes that are running
        self.is_broken = False  # an exception interrupted torch, whose state cannot be trusted now
        self._engines = list(members)
        self._is_in_backward = False
        runtimes_by_device: dict[torch.device, list[ShardedRuntime]] = {}
        for engine, settings in members.items():
            engine.start(self, settings)
            if isinstance(engine.runtime, ShardedRuntime):
                runtimes_by_device.setdefault(settings.device, []).append(engine.runtime)
        for runtimes in runtimes_by_device.values():
            connect(runtimes)
        self._gathering = [engine for engine in members if engine.gathers]
        self._offload_devices = {engine.settings.device for engine in self._gathering if engine.settings.offload}

    def begin_backward(self) -> None:
        if not self._is_in_backward:
            self._is_in_backward = True
            call_after_backward(self._end_backward)

    def wait_for_offloaded_shards(self) -> None:
        """Wait until the device has read the shards in the host's memory, which the script may overwrite next."""
        for device in self._offload_devices:
            if device.type != "cpu":
                torch.accelerator.synchronize(device)

    def recover(self) -> None:
        """After a backward pass that raised, give the model its shards back. Its partial gradients are lost."""
        if self._is_in_backward and not is_in_backward():
            self._is_in_backward, self.is_broken = False, True
            for engine in self._engines:
                engine.leave_backward()

    def stop(self) -> None:
        for engine in self._engines:
            engine.stop(is_broken=self.is_broken)

    def _end_backward(self) -> None:
        """Give the modules their shards back. If all ranks run this pass, also reduce what waits, and free the rest."""
        self._is_in_backward = False
        ranks_meet = self._ranks_meet_in_this_pass()
        for engine in self._engines:
            engine.leave_backward()
        if ranks_meet:
            for engine in self._gathering:
                reuse.end_round(engine.settings.groups, engine.settings.device)
                engine.reduce_leftovers()
                engine.release()
        self.wait_for_offloaded_shards()

    def _ranks_meet_in_this_pass(self) -> bool:
        """Whether every rank must run this backward pass, so that it may free what is gathered.

        As in fairscale, a pass through a lone wrapper that gets no gradient is a rank's own affair.
        """
        for engine in self._gathering:
            if engine.syncs and (engine.got_gradient or not engine.is_root or engine.settings.reshard_after_forward):
                return True
        return False


def prepare(members: Members) -> None:
    """Before a forward pass from outside, make sure that the engines compute with the shards as they are now."""
    trees = {cast(EngineTree, engine.tree) for engine in members if engine.tree is not None}
    for tree in trees:
        tree.recover()
    _check_registered(members)
    is_one_sound_tree = len(trees) == 1 and not any(tree.is_broken for tree in trees)
    if not (is_one_sound_tree and all(engine.is_built_for(settings) for engine, settings in members.items())):
        for tree in trees:
            tree.stop()
        for engine, settings in members.items():
            for shard in engine.shards:
                _place(shard.parameter, settings)
        EngineTree(members)

    called = next(iter(members))
    if called.is_root:
        _release_unless_staying(called, members)
    else:
        for engine in members:
            if engine.has_stale_parameters():
                engine.release()


def _release_unless_staying(root: Engine, members: Members) -> None:
    """Drop all gathered parameters, except those of a stay that may continue."""
    staying_by_group: dict[object, list[Engine]] = {}
    calls_are_even = False
    for engine, settings in members.items():
        if engine.gathers and not settings.reshard_after_forward:
            staying_by_group.setdefault(settings.groups.shard, []).append(engine)
        else:
            calls_are_even |= engine.gathers
            engine.release()

    earlier_stays, root.stays = root.stays, {}
    for group, engines in staying_by_group.items():
        if group in earlier_stays and earlier_stays[group].may_continue():
            root.stays[group] = earlier_stays[group]
            continue
        for engine in engines:
            engine.release()
        # A model that communicates in each call just gathers again, which needs no copy. Not so between micro-batches.
        if not (calls_are_even and root.syncs):
            settings = members[engines[0]]
            root.stays[group] = reuse.Stay(engines, settings.groups, settings.device, calls_are_even)


def _check_registered(members: Members) -> None:
    """Raise if the model holds another parameter in the place of a shard."""
    for engine in members:
        for shard in engine.shards:
            if shard.registered() is not shard.parameter:
                raise RuntimeError(
                    f"{shard.key} was replaced after it was sharded. Replace it before wrapping, "
                    "or change its values inside `with model.summon_full_params():`."
                )


def _place(parameter: torch.Tensor, settings: Settings) -> None:
    """Put a shard where its runtime reads it: in pinned memory with offload, and otherwise on the compute device."""
    data = parameter.data.contiguous()
    if settings.offload and settings.device.type != "cpu":
        data = data.cpu().pin_memory()
    elif data.device != settings.device:
        raise RuntimeError(f"the wrapper computes on {settings.device}, but its parameters are on {data.device}")
    parameter.data = data
