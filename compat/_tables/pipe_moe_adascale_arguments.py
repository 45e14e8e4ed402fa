"""The fate of the arguments of Pipe, its balancing functions, the mixture of experts and AdaScale."""

from compat._tables.fates import Table, mapped, refused

_ACROSS_PROCESSES = refused(
    "Until fairscale 0.1.4, Pipe also ran across processes. Use torch.distributed.pipelining for that.",
    unless=(None, False),
)

_BALANCING = {
    "partitions": mapped("The length of the balance."),
    "module": mapped("Copies of its layers are measured, one at a time."),
}
_MEASURED_ON = mapped("Where the layers are measured. By default the current accelerator, or else the CPU.")

_ADASCALE = {
    "world_size": mapped("The number of ranks whose gradients are averaged. By default all."),
    "scale": mapped("The batch size over the baseline's. By default the ranks times the accumulated passes."),
    "smoothing": mapped("The weight of the past in the moving averages."),
    "num_gradients_to_accumulate": mapped("The number of backward passes in each step."),
}

ARGUMENTS: Table = {
    "Pipe": {
        "module": mapped("A `Sequential`, whose layers keep their names inside `partitions`."),
        "balance": mapped("The number of layers in each partition."),
        "devices": mapped("One for each partition, of any type. By default the accelerators, in order."),
        "chunks": mapped("The number of micro-batches."),
        "checkpoint": mapped("Which micro-batches run under `torch.utils.checkpoint`, in the non-reentrant form."),
        "deferred_batch_norm": mapped("Batch norms update their running statistics once for each whole batch."),
        **dict.fromkeys(
            ("style", "group", "worker_map", "input_device", "pipelined_backward", "retain_graph", "loss_fn"),
            _ACROSS_PROCESSES,
        ),
    },
    "DeferredBatchNorm": {
        **dict.fromkeys(("num_features", "eps", "momentum", "affine"), mapped("As for torch's batch norms.")),
        "chunks": mapped("The number of micro-batches between updates of the running statistics."),
    },
    "balance_by_time": {
        **_BALANCING,
        "sample": mapped("An input of any batch size."),
        "timeout": mapped("The seconds after which no further round of measurements starts."),
        "device": _MEASURED_ON,
    },
    "balance_by_size": {
        **_BALANCING,
        "input": mapped("A whole batch."),
        "chunks": mapped("Activations are counted for one of this many micro-batches."),
        "param_scale": mapped("How many times the parameters count, for gradients and optimizer state."),
        "device": _MEASURED_ON,
    },
    "MOELayer": {
        "gate": mapped("Returns the balancing loss, the weights and the mask, as `Top2Gate` does."),
        "experts": mapped("This rank's expert, or a `ModuleList` of them."),
        "group": mapped("The ranks that exchange tokens through `all_to_all_single`."),
    },
    "Top2Gate": {
        "model_dim": mapped("The number of a token's features."),
        "num_experts": mapped("Of all ranks together."),
    },
    "AdaScale": {
        "optimizer": mapped("Any optimizer, or OSS. It keeps the groups and the state."),
        **_ADASCALE,
        "is_scaled_loss": mapped("Each loss is divided by the number of accumulated passes."),
        "debias_ewma": mapped("The averages are corrected as in Adam. If false, they begin as plain means."),
        "patch_optimizer": refused("From fairscale 0.1.1. Call `step` on the AdaScale object.", unless=(False,)),
    },
    "AdaScaleWrapper": {
        "params": mapped("The parameters or groups for `optim_cls`."),
        **_ADASCALE,
        "debias_ewma": mapped("As in fairscale 0.4.13, it sets AdaScale's `is_scaled_loss`, despite its name."),
        "optim_cls": mapped("Builds the optimizer from `params` and the remaining keywords."),
    },
}
