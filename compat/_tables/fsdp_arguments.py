"""The fate of each argument of FullyShardedDataParallel, flattening, wrapping and activation checkpointing."""

from compat._tables.fates import Table, mapped, no_effect, refused

_NO_SSD = "fairscale dropped offload to an SSD in 0.4.11. Offload to the CPU with `move_params_to_cpu=True`."

ARGUMENTS: Table = {
    "FullyShardedDataParallel": {
        "module": mapped("Its parameters become shards, except those that an inner wrapper owns."),
        "process_group": mapped("The device mesh. A pair `(shard_group, replicate_group)` gives hybrid sharding."),
        "process_group_reduce_scatter": mapped(
            "A group of the same ranks carries the gradients. Without one, `process_group` does."
        ),
        "reshard_after_forward": mapped("`fully_shard`'s argument of the same name."),
        "disable_reshard_on_root": mapped(
            "The outermost wrapper stays gathered between its forward and backward pass."
        ),
        "mixed_precision": mapped(
            "A `MixedPrecisionPolicy`. The shards stay in float32, and float32 inputs become float16."
        ),
        "fp32_reduce_scatter": mapped("The policy's `reduce_dtype` is float32."),
        "flatten_parameters": mapped("One flat shard for the wrapper, or one shard for each parameter."),
        "move_params_to_cpu": mapped("A `CPUOffloadPolicy`. Shards and their gradients stay on the CPU."),
        "compute_dtype": mapped("The policy's `param_dtype`. Without `mixed_precision`, the parameters must have it."),
        "buffer_dtype": mapped("Floating-point buffers are cast to it before a forward pass."),
        "move_grads_to_cpu": mapped(
            "Gradients stay with their shards. A value unlike `move_params_to_cpu` is an error."
        ),
        "bucket_cap_mb": no_effect("torch reduces the gradients of each wrapper in one call."),
        "compute_device": mapped("The mesh's device. Without CPU offload, the parameters must be on it."),
        "no_broadcast_optim_state": mapped("Marks an expert in the shard metadata and in gathered optimizer state."),
        "state_dict_device": mapped("The device of the tensors in `state_dict()`."),
        "clear_autocast_cache": mapped("The cache is cleared after each forward pass."),
        "force_input_to_fp32": mapped(
            "Without `mixed_precision`, float16 inputs are cast to float32, and outside autocast bfloat16 ones too."
        ),
        "verbose": mapped("`repr` shows more settings."),
        "cpu_offload": mapped("The older name of `move_params_to_cpu`."),
        "state_dict_on_rank_0_only": mapped("`state_dict()` is empty except on the wrapper's first rank."),
        "gradient_predivide_factor": mapped(
            "Gradients are divided by it before they are summed, and by the rest after."
        ),
        "allow_reset_parameters": mapped("`reset_parameters()` runs on whole parameters, instead of raising."),
        "sync_module_states": mapped(
            "Not in fairscale. Every rank starts from the first rank's parameters and buffers."
        ),
        "offload_config": refused(_NO_SSD, unless=(None,)),
        "ssd_offload": refused(_NO_SSD, unless=(False, None)),
    },
    "FlattenParamsWrapper": {
        "module": mapped("Its parameters become views of flat ones."),
        "param_list": mapped("The parameters to flatten, or several lists of them."),
        "flat_param_names": mapped("The suffixes of the flat parameters' names."),
        "ssd_offload": refused(_NO_SSD, unless=(False, None)),
        "ssd_directory": no_effect("From fairscale 0.4.5 to 0.4.10, where only `ssd_offload` used it."),
    },
    "FlatParameter": {
        "params": mapped("The tensors to lay end to end."),
        "requires_grad": mapped("As for any parameter."),
    },
    "checkpoint_wrapper": {
        "module": mapped("Its `forward` runs under `torch.utils.checkpoint`, in the non-reentrant form."),
        "offload_to_cpu": mapped("The saved inputs go through `torch.autograd.graph.save_on_cpu`."),
        "maintain_forward_counter": no_effect("From fairscale 0.3.6 to 0.4.0. A module may run any number of times."),
    },
    "auto_wrap_bn": {
        "module": mapped("Each batch norm in it gets a wrapper."),
        "single_rank_pg": mapped("Each rank keeps and trains its own batch norms."),
        "process_group": mapped("The wrappers' group."),
        "fsdp_config": mapped("The wrappers' arguments, in place of the defaults."),
        "wrap_it": mapped("If false, the batch norms are only marked for `config_auto_wrap_policy`."),
        "assert_on_collision": mapped("A batch norm that is marked already is an error."),
    },
}
