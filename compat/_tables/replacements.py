"""What to use in place of the fairscale modules and names that have no shim."""


def _within(module: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{module}.{name}" for name in names)


_FSDP = "nn.data_parallel.fully_sharded_data_parallel"
_CHECKPOINT = "nn.checkpoint.checkpoint_activations"

# Each replacement completes the sentence "Use ...". The row of a module covers everything inside it that has neither
# a shim nor a row of its own.
BY_REPLACEMENT: dict[str, tuple[str, ...]] = {
    "torch.distributed.pipelining": (
        *_within("nn", "PipeRPCWrapper", "pipe"),
        *_within("experimental.nn", "ampnet_pipe", "auto_shard", "distributed_pipeline"),
    ),
    "skippable, stash and pop from compat.nn.pipe.skip, which need no portals": ("nn.pipe.skip",),
    "torch.distributed.tensor.parallel": ("nn.model_parallel",),
    "torch.distributions.Gumbel or torch.nn.functional.one_hot": _within(
        "nn.moe.top2gate", "gumbel_rsample", "one_hot"
    ),
    "torch.optim.AdamW with fused=True, since its weight decay is decoupled": _within(
        "optim", "Adam", "Precision", "adam"
    ),
    "torch.amp.GradScaler": ("optim.layerwise_gradient_scaler", "optim.grad_scaler.OptState", "experimental.optim"),
    "torch.nn.parallel.DistributedDataParallel": (
        *_within("nn.misc", "GradBucket", "ParamBucket", "param_bucket"),
        *_within("nn.data_parallel", "OssDdp", "oss_ddp"),
    ),
    "torch.distributed.algorithms.model_averaging with DistributedDataParallel": ("experimental.nn.data_parallel",),
    "torch.distributed.fsdp.fully_shard with CPUOffloadPolicy": (
        *_within("experimental.nn", "OffloadModel", "offload", "ssd_offload"),
        *_within("nn.misc", "OffloadModel", "offload"),
    ),
    "torch.distributed.fsdp.fully_shard": (
        *_within(_FSDP, "OffloadConfig", "alloc_storage_", "cast_floats_to_right_precision", "free_storage_"),
        f"{_FSDP}.p_assert",
        "nn.data_parallel.OffloadConfig",
        "internal.reduce_scatter_bucketer",
        "utils.reduce_scatter_bucketer",
    ),
    "torch.distributed.checkpoint.state_dict": (
        "nn.data_parallel.fsdp_optim_utils",
        "internal.state_dict",
        "utils.state_dict",
    ),
    "torch.utils.checkpoint": (
        *_within(_CHECKPOINT, "CheckpointFunction", "ThreadLocalCheckpointingState", "autocast"),
        *_within(_CHECKPOINT, "enable_checkpointing", "enable_recomputing"),
        *_within(_CHECKPOINT, "get_rng_state", "is_autocast_enabled", "set_rng_state"),
    ),
    "torch.nn.SyncBatchNorm": _within("experimental.nn", "SyncBatchNorm", "sync_batchnorm"),
    "torch.nn.functional.cross_entropy on chunks of the batch, under torch.utils.checkpoint": _within(
        "experimental.nn", "BaselineSoftmaxNllLoss", "MEVO", "mevo"
    ),
    "torch.profiler with profile_memory=True": ("experimental.tooling",),
    "torch.distributed.checkpoint; torch has no version control for weights": ("experimental.wgit",),
    "the torch feature that took over from each experiment": ("experimental",),
    "torch.distributed.broadcast_object_list": ("internal.object", "utils.object"),
    "torch.testing, and compat.testing.run_ranks to start ranks": (
        "fair_dev",
        *_within("utils", "golden_testing_data", "testing_memory"),
    ),
    "torch.__version__, where a check is still needed": ("version",),
}

REPLACEMENTS: dict[str, str] = {}  # by path
for _replacement, _paths in BY_REPLACEMENT.items():
    REPLACEMENTS.update(dict.fromkeys(_paths, _replacement))
