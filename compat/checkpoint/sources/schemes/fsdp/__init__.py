"""fairscale's FullyShardedDataParallel and FlattenParamsWrapper: flat shards of weights and of optimizer state."""
