"""Choose how many layers each partition of a Pipe gets.

`balancing.py` has the two functions. They measure with `profile.py`, and cut with `blockpartition.py`.
"""

from typing import TYPE_CHECKING

from compat._imports import mirror_fairscale

if TYPE_CHECKING:
    from compat.nn.pipe.balance.balancing import balance_by_size, balance_by_time

__all__ = ["balance_by_size", "balance_by_time"]

mirror_fairscale(__name__)
