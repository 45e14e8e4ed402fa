"""fairscale's FullyShardedDataParallel and FlattenParamsWrapper: flat shards of weights and of optimizer state.

Start at `weights`. `optimizer` joins each rank's state, once `unit_ids` has said which unit each id stands for.
`gathered_optimizer` names state that FSDP gathered. `wrapping` stands in for shard metadata where there is none.
"""
