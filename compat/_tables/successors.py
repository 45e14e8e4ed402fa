"""What takes each shim's place in plain torch, and which recipe of the guide shows it."""

from typing import NamedTuple

from compat._tables import names
from compat._tables.replacements import REPLACEMENTS

RECIPES = "migration_guide/examples/recipes"


class Successor(NamedTuple):
    """The plain torch replacement of a shim or of one of its members."""

    replacement: str  # it completes the sentence "Use ..."
    recipe: str  # the name of a file in `RECIPES`, without its suffix

    @property
    def advice(self) -> str:
        return f"Use {self.replacement}. See {RECIPES}/{self.recipe}.py."


_FSDP = "nn.data_parallel.fully_sharded_data_parallel"
_PARALLEL = "nn.model_parallel"
_DTENSOR = "torch.distributed.tensor"

# By the path at which a shim is defined. The row of a module covers the shims inside it that have no row of their own.
SUCCESSORS: dict[str, Successor] = {
    "optim.oss": Successor("torch.distributed.optim.ZeroRedundancyOptimizer", "oss"),
    "optim.adascale": Successor("a torch.optim optimizer, with a rate that you multiply by the gain", "adascale"),
    "optim.grad_scaler": Successor("torch.amp.GradScaler", "scalers"),
    "optim.utils": Successor("torch.distributed.broadcast_object_list", "broadcast_object"),
    "nn.data_parallel.sharded_ddp": Successor(
        "torch.nn.parallel.DistributedDataParallel, which does not pass its model's attributes on, or "
        "torch.distributed.fsdp.fully_shard to shard the gradients",
        "oss",
    ),
    _FSDP: Successor("torch.distributed.fsdp.fully_shard", "fsdp"),
    f"{_FSDP}.TrainingState": Successor(
        "a flag of your own around torch.distributed.fsdp.fully_shard's passes", "fsdp"
    ),
    f"{_FSDP}.get_fsdp_instances": Successor("the modules that are a torch.distributed.fsdp.FSDPModule", "fsdp"),
    f"{_FSDP}.auto_wrap_bn": Successor("torch.distributed.fsdp.fully_shard on each batch norm", "auto_wrap"),
    f"{_FSDP}.no_pre_load_state_dict_hook": Successor(
        "torch.distributed.checkpoint.state_dict.set_model_state_dict", "state_dicts"
    ),
    "nn.data_parallel.fsdp_optim_utils": Successor("torch.is_tensor(value) and value.dim() == 0", "helpers"),
    "nn.wrap": Successor("torch.distributed.fsdp.fully_shard on each chosen module, innermost first", "auto_wrap"),
    "nn.checkpoint": Successor("torch.utils.checkpoint.checkpoint, with use_reentrant=False", "checkpoint_wrapper"),
    "nn.misc.flatten_params_wrapper": Successor(
        "the plain module, and torch.nn.utils.parameters_to_vector for a flat copy", "flat_parameters"
    ),
    f"{_PARALLEL}.initialize": Successor("torch.distributed.device_mesh.init_device_mesh", "tensor_parallel"),
    f"{_PARALLEL}.layers": Successor(
        f"torch.nn's layers, with ColwiseParallel and RowwiseParallel of {_DTENSOR}.parallel", "tensor_parallel"
    ),
    f"{_PARALLEL}.mappings": Successor(
        f"from_local, redistribute and to_local of {_DTENSOR}.DTensor", "tensor_parallel"
    ),
    f"{_PARALLEL}.cross_entropy": Successor(
        f"cross_entropy under {_DTENSOR}.parallel.loss_parallel", "tensor_parallel"
    ),
    f"{_PARALLEL}.random": Successor("a torch.Generator for each rank, and torch.utils.checkpoint", "parallel_dropout"),
    f"{_PARALLEL}.utils": Successor("torch.chunk and integer division", "helpers"),
    "nn.moe": Successor("a layer of your own on torch.distributed.nn.functional.all_to_all_single", "experts"),
    "nn.pipe": Successor("torch.distributed.pipelining", "pipe"),
    "nn.pipe.skip": Successor("tuples between the stages of torch.distributed.pipelining", "pipe"),
    "nn.pipe.checkpoint": Successor("a flag that the context_fn of torch.utils.checkpoint sets", "checkpoint_wrapper"),
    "nn.pipe.batchnorm": Successor(
        "a subclass of torch.nn's batch norm that collects its micro-batches", "deferred_batch_norm"
    ),
    "nn.pipe.balance": Successor("the balance that it gave, as a constant for torch.distributed.pipelining", "balance"),
    "internal.containers": Successor("torch.utils._pytree", "helpers"),
    "internal.parallel": Successor("torch.distributed.new_group and torch.chunk", "helpers"),
    "internal.params": Successor("torch.distributed, torch.nn.utils.get_total_norm and torch.utils._pytree", "helpers"),
    "internal.version": Successor("torch.__version__, which compares as a version", "helpers"),
    "fair_dev.testing.testing": Successor("no wrapper at all, or a torch.distributed group of one rank", "helpers"),
}

# The modules that hold several of the above.
_PACKAGES = {
    "nn.data_parallel": "torch.distributed.fsdp.fully_shard or torch.nn.parallel.DistributedDataParallel",
    "nn.model_parallel": "torch.distributed.tensor.parallel",
    "optim": "torch.distributed.optim.ZeroRedundancyOptimizer and torch.amp.GradScaler",
}


def advice_for(path: str) -> str | None:
    """What to use in place of a module or name of fairscale's, with a shim or without. None if no table knows it."""
    parts = _definition_of(names.todays_path(path)).split(".")
    while parts:
        prefix = ".".join(parts)
        if prefix in SUCCESSORS:
            return SUCCESSORS[prefix].advice
        if replacement := REPLACEMENTS.get(prefix) or _PACKAGES.get(prefix):
            return f"Use {replacement}."
        parts.pop()
    return None


def _definition_of(path: str) -> str:
    """The path at which the shim in a path is defined, as `nn.pipe.pipe.Pipe` for `nn.Pipe.forward`."""
    module = path
    while module:
        module, _, name = module.rpartition(".")
        if name in names.SHIMS.get(module, ()):
            return f"{module}.{name}"
        if name in names.EXPORTS.get(module, ()):
            return f"{names.home(name, module)}.{name}"
    return path
