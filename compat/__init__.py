"""The way from fairscale to native torch. Subpackages load on first use."""

from compat._imports import mirror_fairscale

__version__ = "0.7.0"

mirror_fairscale(__name__)
