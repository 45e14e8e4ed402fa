"""torch's own FSDP with a file for each rank: ShardedTensors, DTensors and local state dicts."""
