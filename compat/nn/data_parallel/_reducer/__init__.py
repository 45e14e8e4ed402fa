"""The averaging of ShardedDataParallel's gradients during the backward pass.

Start with `reducer.py`, which follows each pass, and asks `training_loop.py` whether it counts. `layout.py` groups
the gradients into buckets, `bucket.py` is one message, and `schedule.py` sends them in an order that all ranks share.
"""
