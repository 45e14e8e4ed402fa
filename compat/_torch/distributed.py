"""Process groups, DistributedDataParallel and `fully_shard`."""

import sys
from typing import Any

import torch

from compat._torch.fsdp1 import is_fsdp1


def ranks_averaging(parameters: list[torch.nn.Parameter]) -> list[int]:
    """If this code runs inside a DistributedDataParallel that holds one of the parameters, that wrapper's ranks."""
    ddp = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
    if ddp is None or set(map(id, parameters)).isdisjoint(map(id, ddp._module_parameters)):
        return []
    return torch.distributed.get_process_group_ranks(ddp.process_group)


def group_by_name(name: str) -> "torch.distributed.ProcessGroup":
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type, unused-ignore]


def expect_new_forward(sharded_module: Any) -> None:
    """Make a `fully_shard` module that has had its backward treat its next call as a forward pass of its own."""
    state = sharded_module._get_fsdp_state()
    state._training_state = type(state._training_state).IDLE


def reduce_scatter(output: torch.Tensor, whole: torch.Tensor, group: Any) -> None:
    """Sum `whole` over the group, and leave each rank its part. torch 2.13 renames the function."""
    function = getattr(torch.distributed, "reduce_scatter_single", None) or torch.distributed.reduce_scatter_tensor
    function(output, whole, group=group)


def data_parallel_groups(module: Any) -> list[Any]:
    """The groups of an FSDP1 wrapper, or of a module that `replicate` was applied to."""
    if is_fsdp1(module):
        return [module.process_group, vars(module).get("_inter_node_pg")]
    composable = sys.modules.get("torch.distributed._composable.replicate")
    if composable is None or not isinstance(module, composable.DDP):
        return []
    state = composable.replicate.state(module)
    if state.has_initialized:
        return [state._ddp.process_group]
    mesh = state._init_kwargs.get("device_mesh")
    return [state._init_kwargs.get("process_group") or (mesh.get_group() if mesh else torch.distributed.group.WORLD)]
