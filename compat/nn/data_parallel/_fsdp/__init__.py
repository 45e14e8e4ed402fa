"""The parts behind FullyShardedDataParallel.

A *unit* is what is sharded as one vector: a wrapper's flat parameter, or one parameter of an unflattened wrapper. Each
rank's optimizer holds a *shard* of it, and the model computes with the *whole* unit, gathered from all shards.

Start with `shards.py`, which cuts the units, and `engine.py`, which runs one wrapper's passes on the `fully_shard` in
`runtime.py`. `engine_tree.py` ties the engines of a model together, and `reuse.py` decides when they gather again.
`base.py` has the wrapper's attributes, and `checkpoint_methods.py` its state dicts.
"""
