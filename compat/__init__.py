"""The way from fairscale to native torch. Subpackages load on first use.

`nn`, `optim`, `internal`, `utils` and `fair_dev` are the shims, under fairscale's paths. `checkpoint` converts, loads
and saves files, `migrate` is the command line, `run` starts unedited programs, and `testing` proves a migration.
"""

from compat._imports import mirror_fairscale

__version__ = "0.7.0"

mirror_fairscale(__name__)
