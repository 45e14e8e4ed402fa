"""A wrapper's shards, described for `local_metadata_dict()` and for `compat.checkpoint`."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from compat.checkpoint.descriptions.protocol import LiveShard
from compat.checkpoint.layouts.fsdp import exchange_leaves, shard_padding
from compat.checkpoint.layouts.names import join, unwrapped
from compat.nn.data_parallel._fsdp.groups import Groups
from compat.nn.data_parallel._fsdp.shards import Shard


def wrapper_metadata(path: str, shards: Sequence[Shard], groups: Groups, *, expert: bool) -> dict[str, Any]:
    """One wrapper's entry in `param_metadata`, in fairscale's format."""
    units, ties = {}, []
    for shard in shards:
        names = [unwrapped(slot.name) for slot in shard.packing.owners]
        units[shard.key] = {
            "names": names,
            "shapes": list(shard.packing.shapes),
            "numels": list(shard.packing.numels),
            "padding": shard_padding(shard.numel, groups.size, groups.rank),
        }
        if shard.flattener:
            ties += [exchange_leaves(names[index], unwrapped(alias.name)) for index, alias in shard.packing.aliases]
    return {"fsdp_path": path, "params": units, "no_broadcast_optim_state": expert, "shared_param_info": ties}


def describe_shards(
    path: str, module: nn.Module, shards: Sequence[Shard], groups: Groups, *, expert: bool
) -> list[LiveShard]:
    """The shards of the wrapper `module`, which is at `path` in the plain model, for `load` and `save`."""
    paths: dict[nn.Module, list[str]] = {}  # a module that is registered twice ties all its parameters
    for name, submodule in module.named_modules(remove_duplicate=False):
        paths.setdefault(submodule, []).append(join(path, unwrapped(name)))
    described = []
    for shard in shards:
        unit = shard.unit(path, groups)
        ties = []
        for index, slot in shard.packing.places:
            member = unit.members[index].name
            names = [join(module_path, slot.attribute) for module_path in paths[slot.module]]
            ties += [(member, name) for name in names if name != member]
        place = groups.rank, groups.size, groups.shard, groups.replicate
        described.append(LiveShard(shard.parameter, unit, tuple(ties), *place, expert))
    return described
