"""Sharded data parallelism.

Start with `fully_sharded_data_parallel.py`, whose parts are in `_fsdp`, or with `sharded_ddp.py`, whose averaging of
gradients is in `_reducer`.
"""

from typing import TYPE_CHECKING

from compat._imports import mirror_fairscale

if TYPE_CHECKING:
    from compat.nn.data_parallel.fully_sharded_data_parallel import FullyShardedDataParallel as FullyShardedDataParallel
    from compat.nn.data_parallel.fully_sharded_data_parallel import TrainingState as TrainingState
    from compat.nn.data_parallel.fully_sharded_data_parallel import auto_wrap_bn as auto_wrap_bn
    from compat.nn.data_parallel.fully_sharded_data_parallel import get_fsdp_instances as get_fsdp_instances
    from compat.nn.data_parallel.fully_sharded_data_parallel import (
        no_pre_load_state_dict_hook as no_pre_load_state_dict_hook,
    )
    from compat.nn.data_parallel.sharded_ddp import ShardedDataParallel as ShardedDataParallel

mirror_fairscale(__name__)
