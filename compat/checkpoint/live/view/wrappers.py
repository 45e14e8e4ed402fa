"""See through a model's wrappers: the plain names of its modules, and the groups that it communicates in."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from compat._torch.distributed import data_parallel_groups
from compat._torch.dtensor import dtensor_layout
from compat._torch.fsdp1 import fsdp1_members, is_fsdp1, reshard_fsdp1
from compat._torch.modules import WRAPPER_CHILDREN, own_buffers, own_modules, own_parameters
from compat.checkpoint.descriptions import protocol
from compat.checkpoint.descriptions.protocol import splits_of
from compat.checkpoint.errors import CheckpointError, UnsupportedError
from compat.checkpoint.layouts import names
from compat.checkpoint.layouts.names import join
from compat.checkpoint.ranks.group_team import GroupTeam
from compat.checkpoint.ranks.team import Team

_WRAPPER_CHILDREN = {*names.WRAPPER_CHILDREN, *WRAPPER_CHILDREN}
_FAIRSCALE_SHARDS = {
    "FullyShardedDataParallel",
    "OSS",
    "ColumnParallelLinear",
    "RowParallelLinear",
    "ParallelEmbedding",
    "VocabParallelEmbedding",
}


def plain_name(name: str) -> str:
    """A name without the children that wrappers put into it: `a._fpw_module.weight` becomes `a.weight`."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_CHILDREN)


def plain_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module under each of its paths in the plain model. A wrapper has the path of what it wraps."""
    yield path, module
    is_replicating = isinstance(module, nn.DataParallel) or _replicating_group(module) is not None
    for name, child in own_modules(module).items():
        if child is not None:
            is_wrapped = name in _WRAPPER_CHILDREN or (is_replicating and name == "module")
            yield from plain_modules(child, path if is_wrapped else join(path, name))


def reshard(model: nn.Module) -> None:
    """Drop the whole parameters that a forward pass without a backward pass leaves behind."""
    protocol.reshard(model)
    _restore_dtensors(model)
    for module in filter(is_fsdp1, model.modules()):
        reshard_fsdp1(module)


def _restore_dtensors(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def team_of(
    model: nn.Module,
    optimizer: Any,
    process_group: dist.ProcessGroup | None,
    tensor_parallel_group: dist.ProcessGroup | None,
) -> Team:
    """Check the arguments of `load` or `save`, and connect the ranks that make the call together."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise TypeError(f"the optimizer must be a torch.optim.Optimizer, not a {type(optimizer).__name__}")
    _refuse_fairscale([*model.modules(), optimizer])
    devices = (parameter.device for parameter in model.parameters())
    accelerator = next((device for device in devices if device.type not in ("cpu", "meta")), None)
    for keyword, group in (("process_group", process_group), ("tensor_parallel_group", tensor_parallel_group)):
        if isinstance(group, DeviceMesh):
            raise TypeError(f"{keyword} must be a process group, not a DeviceMesh. Pass its get_group().")
        if group is not None and dist.get_rank(group) < 0:
            raise CheckpointError(f"this rank is not in {keyword}", advice="Make the call only on that group's ranks.")
    groups = groups_of(model, optimizer) if process_group is None else [process_group]
    if tensor_parallel_group is not None:
        groups.append(tensor_parallel_group)
    return GroupTeam(groups, accelerator)


def groups_of(model: nn.Module, optimizer: Any) -> list[dist.ProcessGroup]:
    """The process groups in which a model and its optimizer communicate."""
    _restore_dtensors(model)  # whole parameters have no mesh
    groups = [*_groups(model), getattr(optimizer, "process_group", None)]
    return [group for group in groups if isinstance(group, dist.ProcessGroup)]


def groups_by_holder(model: nn.Module, optimizer: Any) -> dict[int, list[dist.ProcessGroup]]:
    """By the id of each parameter, the groups across which a wrapper, a mesh or the optimizer copies or shards it."""
    pairs: list[tuple[nn.Parameter, Any]] = []
    for shard in protocol.live_shards(model):
        pairs += [(shard.parameter, shard.shard_group), (shard.parameter, shard.replicate_group)]
    for module in model.modules():
        for group in filter(None, (_replicating_group(module), *data_parallel_groups(module))):
            pairs += [(parameter, group) for parameter in _managed_parameters(module)]
    for parameter in model.parameters():
        if (layout := dtensor_layout(parameter)) is not None and layout.mesh.get_coordinate() is not None:
            pairs += [(parameter, group) for group in layout.mesh.get_all_groups()]
    for settings in getattr(optimizer, "param_groups", ()):
        pairs += [(parameter, getattr(optimizer, "process_group", None)) for parameter in settings["params"]]
    groups: dict[int, list[dist.ProcessGroup]] = {}
    for parameter, group in pairs:
        if isinstance(group, dist.ProcessGroup):
            groups.setdefault(id(parameter), []).append(group)
    return groups


def _managed_parameters(wrapper: Any) -> list[Any]:
    """The parameters that a data-parallel wrapper keeps alike or shards, without those that it was told to ignore."""
    if is_fsdp1(wrapper):
        return [member.holder for member in fsdp1_members(wrapper)]
    if isinstance(wrapper, nn.parallel.DistributedDataParallel):
        named = wrapper.module.named_parameters()
        return [parameter for name, parameter in named if name not in wrapper.parameters_to_ignore]
    return list(wrapper.parameters())


def _fairscale_classes(kind: type) -> set[str]:
    """The names of real fairscale's classes that a class is, or derives from."""
    return {base.__name__ for base in kind.__mro__ if base.__module__.startswith("fairscale.")}


def _refuse_fairscale(parts: list[Any]) -> None:
    """Refuse fairscale's own sharded classes. They do not describe their shards, which would pass for whole tensors."""
    for kind in set(map(type, parts)):
        if sharded := _fairscale_classes(kind) & _FAIRSCALE_SHARDS:
            raise UnsupportedError(f"this {min(sharded)} is fairscale's own", advice="Import it from compat instead.")


def _replicating_group(module: nn.Module) -> Any:
    """The group whose ranks each have a copy of what a module wraps, or None if it is no such wrapper."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return module.process_group
    if "ShardedDataParallel" in _fairscale_classes(type(module)):  # it holds whole weights, so it need not be ours
        return vars(module).get("_process_group")
    return protocol.replica_group_of(module)


def _groups(model: nn.Module) -> Iterator[Any]:
    """The groups of all wrappers, split layers and meshes in a model. None stands where a module has none."""
    for shard in protocol.live_shards(model):
        yield from (shard.shard_group, shard.replicate_group)
    meshes = {}
    for module in model.modules():
        yield from (_replicating_group(module), protocol.expert_group_of(module))
        yield from data_parallel_groups(module)
        yield from (split.group for split in splits_of(module).values())
        tensors = [*own_parameters(module).values(), *own_buffers(module).values()]
        layouts = [*map(dtensor_layout, tensors), *(member.layout for member in fsdp1_members(module))]
        meshes.update({id(layout.mesh): layout.mesh for layout in layouts if layout is not None})
    for mesh in meshes.values():
        if mesh.get_coordinate() is not None:
            yield from mesh.get_all_groups()
