"""Activation checkpointing: running a module again in the backward pass, in place of keeping its activations.

`checkpoint_activations.py` has `checkpoint_wrapper`. Saved files are the business of `compat.checkpoint`.
"""

from compat._imports import mirror_fairscale

mirror_fairscale(__name__)
