"""Pipeline parallelism over the devices of one process.

Start with `pipe.py`. `checkpoint.py` recomputes a partition, `skip` carries tensors past layers, and `balance`
chooses the partitions.
"""

from typing import TYPE_CHECKING

from compat._imports import mirror_fairscale

if TYPE_CHECKING:
    from compat.nn.pipe.checkpoint import is_checkpointing, is_recomputing
    from compat.nn.pipe.pipe import Pipe

__all__ = ["Pipe", "is_checkpointing", "is_recomputing"]

mirror_fairscale(__name__)
