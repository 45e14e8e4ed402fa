"""Wrapping of submodules, by hand or by policy. All of it is in `auto_wrap.py`."""

from compat._imports import mirror_fairscale

mirror_fairscale(__name__)
