"""torch's own FSDP with a file for each rank: ShardedTensors, DTensors and local state dicts.

Start at `weights`, which joins sharded tensors with `piece_joining`. `optimizer` does that for their state. The
`local_` modules read what a rank saves without torch's help, and `stretches` its state under `use_orig_params`.
"""
