"""Which of fairscale's names have a shim, where old import paths lead, and what replaces the rest.

Paths are relative to the package: "optim.oss" stands for both `fairscale.optim.oss` and `compat.optim.oss`.
"""

from compat._tables.replacements import BY_REPLACEMENT, REPLACEMENTS

_WRAPPING = ("auto_wrap", "config_auto_wrap_policy", "default_auto_wrap_policy", "enable_wrap", "wrap")

# Each module with shims, and the names that it defines. A new shim needs a row here.
SHIMS: dict[str, tuple[str, ...]] = {
    "optim.oss": ("OSS",),
    "optim.adascale": ("AdaScale", "AdaScaleWrapper"),
    "optim.grad_scaler": ("GradScaler", "ShardedGradScaler"),
    "nn.data_parallel.sharded_ddp": ("ShardedDataParallel",),
    "nn.data_parallel.fully_sharded_data_parallel": (
        "FullyShardedDataParallel",
        "TrainingState",
        "auto_wrap_bn",
        "get_fsdp_instances",
        "no_pre_load_state_dict_hook",
    ),
    "nn.data_parallel.fsdp_optim_utils": ("is_singleton_tensor",),
    "nn.wrap.auto_wrap": ("ConfigAutoWrap", *_WRAPPING),
    "nn.checkpoint.checkpoint_activations": (
        "checkpoint_wrapper",
        "disable_checkpointing",
        "is_checkpointing",
        "is_recomputing",
    ),
    "nn.checkpoint.checkpoint_utils": ("patch_batchnorm",),
    "nn.misc.flatten_params_wrapper": ("FlatParameter", "FlattenParamsWrapper"),
    "nn.model_parallel.initialize": (
        "destroy_model_parallel",
        "get_data_parallel_group",
        "get_data_parallel_rank",
        "get_data_parallel_world_size",
        "get_model_parallel_group",
        "get_model_parallel_rank",
        "get_model_parallel_src_rank",
        "get_model_parallel_world_size",
        "get_pipeline_parallel_group",
        "get_pipeline_parallel_ranks",
        "initialize_model_parallel",
        "model_parallel_is_initialized",
    ),
    "nn.model_parallel.layers": (
        "ColumnParallelLinear",
        "ParallelEmbedding",
        "RowParallelLinear",
        "VocabParallelEmbedding",
    ),
    "nn.model_parallel.mappings": (
        "copy_to_model_parallel_region",
        "gather_from_model_parallel_region",
        "reduce_from_model_parallel_region",
        "scatter_to_model_parallel_region",
    ),
    "nn.model_parallel.cross_entropy": ("vocab_parallel_cross_entropy",),
    "nn.model_parallel.random": (
        "CudaRNGStatesTracker",
        "checkpoint",
        "get_cuda_rng_tracker",
        "model_parallel_cuda_manual_seed",
    ),
    "nn.model_parallel.utils": (
        "VocabUtility",
        "divide_and_check_no_remainder",
        "ensure_divisibility",
        "split_tensor_along_last_dim",
    ),
    "nn.moe.moe_layer": ("MOELayer",),
    "nn.moe.top2gate": ("Top2Gate", "top2gating"),
    "nn.pipe.pipe": ("Pipe",),
    "nn.pipe.batchnorm": ("DeferredBatchNorm",),
    "nn.pipe.checkpoint": ("is_checkpointing", "is_recomputing"),
    "nn.pipe.skip.namespace": ("Namespace",),
    "nn.pipe.skip.skippable": ("Skippable", "pop", "skippable", "stash", "verify_skippables"),
    "nn.pipe.skip.tracker": ("SkipTracker", "current_skip_tracker", "use_skip_tracker"),
    "nn.pipe.balance.balancing": ("balance_by_size", "balance_by_time"),
    "nn.pipe.balance.blockpartition": ("solve",),
    "nn.pipe.balance.profile": ("layerwise_sandbox", "profile_sizes", "profile_times"),
    "optim.utils": ("broadcast_object",),
    "internal.containers": (
        "apply_to_tensors",
        "apply_to_type",
        "from_np",
        "pack_kwargs",
        "split_non_tensors",
        "to_np",
        "unpack_kwargs",
        "unpack_non_tensors",
    ),
    "internal.parallel": (
        "ProcessGroupName",
        "chunk_and_pad",
        "enable_pytorch_sync_bn",
        "get_process_group_cached",
        "validate_process_group",
    ),
    "internal.params": ("Workhandle", "calc_grad_norm", "get_global_rank", "recursive_copy_to_device"),
    "internal.version": ("torch_version",),
    "fair_dev.testing.testing": ("DummyProcessGroup",),
}

# The shims that a package or module offers though another defines them. They load on first use.
EXPORTS: dict[str, tuple[str, ...]] = {
    "optim": ("AdaScale", "AdaScaleWrapper", "GradScaler", "OSS"),
    "optim.utils": SHIMS["internal.params"],
    "nn": (
        "FlattenParamsWrapper",
        "FullyShardedDataParallel",
        "MOELayer",
        "Pipe",
        "ShardedDataParallel",
        "Top2Gate",
        "checkpoint_wrapper",
        *_WRAPPING,
    ),
    "nn.data_parallel": ("ShardedDataParallel", *SHIMS["nn.data_parallel.fully_sharded_data_parallel"]),
    "nn.data_parallel.fully_sharded_data_parallel": SHIMS["internal.parallel"],
    "nn.wrap": _WRAPPING,
    "nn.moe": ("MOELayer", "Top2Gate"),
    "nn.pipe": ("Pipe", "is_checkpointing", "is_recomputing"),
    "nn.pipe.skip": ("Namespace", "pop", "skippable", "stash", "verify_skippables"),
    "nn.pipe.balance": SHIMS["nn.pipe.balance.balancing"],
    "nn.checkpoint": ("checkpoint_wrapper", "is_checkpointing", "is_recomputing"),
    "nn.misc": ("FlattenParamsWrapper", "checkpoint_wrapper"),
    "nn.model_parallel": (
        *SHIMS["nn.model_parallel.initialize"],
        *SHIMS["nn.model_parallel.layers"],
        *SHIMS["nn.model_parallel.mappings"],
        "get_cuda_rng_tracker",
        "model_parallel_cuda_manual_seed",
        "vocab_parallel_cross_entropy",
    ),
    "internal": ("torch_version",),
    "internal.params": ("broadcast_object",),
    "utils": ("torch_version",),
    "fair_dev.testing.testing": ("torch_version",),
}

# Modules of earlier releases, and where they are today.
OLD_PATHS: dict[str, str] = {
    "nn.misc.checkpoint_activations": "nn.checkpoint.checkpoint_activations",
    "nn.misc.misc": "nn.checkpoint.checkpoint_utils",
    "utils.containers": "internal.containers",
    "utils.parallel": "internal.parallel",
    "utils.params": "internal.params",
    "utils.testing": "fair_dev.testing.testing",
    "utils.version": "internal.version",
}


def home(name: str, package: str = "") -> str:
    """The module that defines a shim. Of several with that name, it is the one inside `package`, or else the first."""
    modules = [module for module, names in SHIMS.items() if name in names]
    return next((module for module in modules if module.startswith(f"{package}.")), modules[0])


def todays_path(path: str) -> str:
    """The path of a module or name, with an old module path replaced."""
    for old, today in OLD_PATHS.items():
        if path == old or path.startswith(f"{old}."):
            return today + path.removeprefix(old)
    return path


def has_shim(path: str) -> bool:
    """Whether a module or name can be imported from compat."""
    path = todays_path(path)
    module, _, name = path.rpartition(".")
    is_module = not path or any(f"{known}.".startswith(f"{path}.") for known in (*SHIMS, *EXPORTS))
    return is_module or name in SHIMS.get(module, ()) or name in EXPORTS.get(module, ())


def explain_absence(path: str) -> str | None:
    """The message for a module or name without a shim. None if it has one, or if fairscale had no such thing."""
    parts = todays_path(path).split(".")
    while parts and ".".join(parts) not in REPLACEMENTS:
        parts.pop()
    if not parts or has_shim(path):
        return None
    lines = [f"compat has no shim for fairscale.{path}. Use {REPLACEMENTS['.'.join(parts)]}."]
    # An import stops at the first missing package, which then has to answer for all that is inside.
    for replacement, paths in BY_REPLACEMENT.items():
        if inside := [other for other in paths if other.startswith(f"{path}.")]:
            lines.append(f"  For {', '.join(inside)}: {replacement}.")
    return "\n".join(lines)
