"""Tensor parallelism with plain local weights, under fairscale's names.

Start with `layers.py`. It builds on the groups of `initialize.py` and the collectives of `mappings.py`.
"""

from compat._imports import mirror_fairscale

mirror_fairscale(__name__)
