"""The methods and attributes of fairscale's wrappers that code relies on, and what replaces each in plain torch."""

import enum
from typing import NamedTuple

from compat._tables.successors import Successor


class Rarity(enum.Enum):
    """How much a name alone says. Each value completes the sentence "`audit` lists it ..."."""

    UNIQUE = "in any file"
    TOLD_BY_CALL = "in any file, with fairscale's arguments"
    SHARED = "in a file that imports its class"
    COMMON = "on an object that the code builds from its class"


class WrapperMember(NamedTuple):
    """A method or attribute of fairscale's wrappers."""

    owners: tuple[str, ...]  # the classes that have it, or that put it on their parameters
    rarity: Rarity
    successor: Successor

    @property
    def counts_anywhere(self) -> bool:
        return self.rarity in (Rarity.UNIQUE, Rarity.TOLD_BY_CALL)


_FSDP, _OSS, _DDP = ("FullyShardedDataParallel",), ("OSS",), ("ShardedDataParallel",)
_FLAT, _ADASCALE = ("FlattenParamsWrapper", "FlatParameter"), ("AdaScale", "AdaScaleWrapper")
_LINEAR = ("ColumnParallelLinear", "RowParallelLinear")
_UNIQUE, _TOLD_BY_CALL, _SHARED, _COMMON = Rarity
_DCP = "torch.distributed.checkpoint"
_FSDP_MODULE = "torch.distributed.fsdp.FSDPModule"

# The names, their owners, their rarity, their replacement and their recipe.
ROWS: list[tuple[str, tuple[str, ...], Rarity, str, str]] = [
    ("local_state_dict local_metadata_dict", _FSDP, _UNIQUE, f"{_DCP}.save, with get_state_dict", "state_dicts"),
    ("load_local_state_dict", _FSDP, _UNIQUE, f"{_DCP}.load, with set_state_dict", "state_dicts"),
    ("consolidate_shard_weights", _FSDP, _UNIQUE, f"{_DCP}.format_utils.dcp_to_torch_save", "state_dicts"),
    (
        "gather_full_optim_state_dict",
        _FSDP,
        _UNIQUE,
        f"{_DCP}.state_dict.get_optimizer_state_dict, with full_state_dict=True",
        "state_dicts",
    ),
    (
        "get_shard_from_optim_state_dict",
        _FSDP,
        _UNIQUE,
        f"{_DCP}.state_dict.set_optimizer_state_dict, with full_state_dict=True",
        "state_dicts",
    ),
    (
        "summon_full_params",
        _FSDP,
        _TOLD_BY_CALL,
        f"unshard of {_FSDP_MODULE} to read, and full_tensor and distribute_tensor to write",
        "summon_full_params",
    ),
    ("clip_grad_norm_", _FSDP, _TOLD_BY_CALL, "torch.nn.utils.clip_grad_norm_", "fsdp"),
    (
        "no_sync",
        _FSDP + _DDP,
        _SHARED,
        f"set_requires_gradient_sync of {_FSDP_MODULE}, or no_sync of DistributedDataParallel",
        "fsdp",
    ),
    ("set_gradient_divide_factors", _FSDP, _UNIQUE, f"set_gradient_divide_factor of {_FSDP_MODULE}", "fsdp"),
    ("_is_sharded", _FSDP, _UNIQUE, "isinstance(parameter, torch.distributed.tensor.DTensor)", "fsdp"),
    ("_orig_size", _FSDP, _UNIQUE, "the shape of the torch.distributed.tensor.DTensor, which is the whole one", "fsdp"),
    ("_fp32_shard", _FSDP, _UNIQUE, "to_local of torch.distributed.tensor.DTensor", "fsdp"),
    ("_fpw_module", _FSDP + _FLAT, _UNIQUE, "the torch.nn.Module itself, since fully_shard adds no wrapper", "fsdp"),
    ("_fsdp_wrapped_module", _FSDP, _SHARED, "the torch.nn.Module itself, since fully_shard adds no wrapper", "fsdp"),
    ("module", _FSDP, _COMMON, "the torch.nn.Module itself, since fully_shard adds no wrapper", "fsdp"),
    ("non_shared_params", _FSDP, _UNIQUE, "parameters of torch.nn.Module", "fsdp"),
    ("params_with_grad", _FSDP, _COMMON, "parameters of torch.nn.Module", "fsdp"),
    ("append_shared_param", _FSDP, _UNIQUE, "one torch.distributed.fsdp.fully_shard for all that share it", "fsdp"),
    ("_reset_lazy_init", _FSDP, _UNIQUE, f"reshard of {_FSDP_MODULE}, or nothing", "fsdp"),
    ("_lazy_init _is_root", _FSDP, _SHARED, "nothing, since torch finds the root in the first forward pass", "fsdp"),
    ("assert_state training_state", _FSDP, _COMMON, "a flag of your own, since torch keeps its state private", "fsdp"),
    ("process_group rank world_size", _FSDP, _COMMON, "a torch.distributed.device_mesh.DeviceMesh", "fsdp"),
    ("clip_grad_norm", _OSS, _TOLD_BY_CALL, "torch.nn.utils.clip_grad_norm_", "oss"),
    (
        "consolidate_state_dict",
        _OSS,
        _TOLD_BY_CALL,
        "consolidate_state_dict(to=rank) of torch.distributed.optim.ZeroRedundancyOptimizer",
        "oss",
    ),
    ("partition_parameters", _OSS, _UNIQUE, "optim of torch.distributed.optim.ZeroRedundancyOptimizer", "oss"),
    ("refresh_trainable", _OSS + _DDP, _UNIQUE, "a new torch.nn.parallel.DistributedDataParallel", "oss"),
    ("sync_buffers", _DDP, _UNIQUE, "torch.distributed.broadcast of each buffer", "oss"),
    ("reduce", _DDP, _COMMON, "a last backward pass outside no_sync, or torch.distributed.all_reduce", "oss"),
    (
        "set_num_gradients_to_accumulate scale_grad_by_num_grads_to_accum",
        _ADASCALE,
        _UNIQUE,
        "a torch.optim optimizer, and a loss that you divide by the number of passes",
        "adascale",
    ),
    ("gain set_scale unhook", _ADASCALE, _COMMON, "a gain that you compute in torch's gradient hooks", "adascale"),
    ("flat_state_dict", _FLAT, _UNIQUE, "state_dict of torch.nn.Module", "flat_parameters"),
    ("flat_param_0", _FSDP + _FLAT, _UNIQUE, "torch.nn.utils.parameters_to_vector", "flat_parameters"),
    ("flat_param flat_params", _FLAT, _COMMON, "torch.nn.utils.parameters_to_vector", "flat_parameters"),
    ("get_param_views unflatten_params", _FLAT, _UNIQUE, "parameters of torch.nn.Module", "flat_parameters"),
    ("get_master_weight", _LINEAR, _UNIQUE, "full_tensor of torch.distributed.tensor.DTensor", "tensor_parallel"),
    ("l_aux", ("MOELayer",), _COMMON, "a balancing loss that your own torch.nn.Module keeps", "experts"),
    ("partitions devices", ("Pipe",), _COMMON, "a PipelineStage of torch.distributed.pipelining on each rank", "pipe"),
]


def _by_name() -> dict[str, WrapperMember]:
    members = {}
    for names, owners, rarity, replacement, recipe in ROWS:
        members.update(dict.fromkeys(names.split(), WrapperMember(owners, rarity, Successor(replacement, recipe))))
    return members


MEMBERS = _by_name()
OWNERS = set().union(*(member.owners for member in MEMBERS.values()))
