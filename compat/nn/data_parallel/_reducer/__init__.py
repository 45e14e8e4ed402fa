"""The averaging of ShardedDataParallel's gradients during the backward pass."""
