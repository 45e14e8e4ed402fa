"""The fate of the arguments in `nn.model_parallel`."""

from compat._tables.fates import Table, mapped, no_effect

_INIT_METHOD = mapped("Fills the whole weight, of which each rank keeps its part. Seed all ranks alike.")

_LINEAR_SHAPE = {
    "in_features": mapped("Of the whole layer."),
    "out_features": mapped("Of the whole layer."),
    "bias": mapped("Adds a bias, which starts at zero."),
}
_LINEAR_WEIGHT = {
    "init_method": _INIT_METHOD,
    "stride": mapped("The whole weight is this many blocks, and a rank holds its piece of each."),
    "keep_master_weight_for_test": mapped("Keeps the whole initial weight as `.master_weight`."),
}
_EMBEDDING = {
    "num_embeddings": mapped("Of the whole vocabulary."),
    "embedding_dim": mapped("Of a whole vector."),
    "padding_idx": mapped("A token of the whole vocabulary, whose vector gets no gradient."),
    "max_norm": mapped("Limits the norm of each whole vector that is looked up."),
    "norm_type": mapped("The norm for `max_norm`."),
    "scale_grad_by_freq": mapped("Divides a token's gradient by its count in the batch."),
    "sparse": mapped("The weight's gradient is sparse."),
    "init_method": _INIT_METHOD,
}

ARGUMENTS: Table = {
    "initialize_model_parallel": {
        "model_parallel_size_": mapped("The number of neighbouring ranks that share a model, and at most all."),
        "pipeline_length": mapped("The number of ranks in each pipeline group."),
        "model_parallel_backend": mapped("The backend of the model parallel groups."),
        "pipeline_backend": mapped("The backend of the pipeline groups."),
        "ddp_backend": mapped("The backend of the data parallel groups."),
    },
    "ColumnParallelLinear": {
        **_LINEAR_SHAPE,
        "gather_output": mapped("Every rank gets all ranks' outputs, joined in the order of the ranks."),
        **_LINEAR_WEIGHT,
    },
    "RowParallelLinear": {
        **_LINEAR_SHAPE,
        "input_is_parallel": mapped("The input is already this rank's piece."),
        **_LINEAR_WEIGHT,
    },
    "VocabParallelEmbedding": _EMBEDDING,
    "ParallelEmbedding": {**_EMBEDDING, "keep_master_weight_for_test": no_effect("fairscale ignores it too.")},
}
