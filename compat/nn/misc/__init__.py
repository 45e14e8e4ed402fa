"""Flat parameters: many parameters as views of one vector.

Start with `flatten_params_wrapper.py`. FullyShardedDataParallel shards such vectors, and uses `_packing.py` too.
"""

from compat._imports import mirror_fairscale

mirror_fairscale(__name__)
