"""Model wrappers under fairscale's names. Each loads on first use.

`data_parallel` has FullyShardedDataParallel and ShardedDataParallel, `wrap` applies a wrapper to many modules, and
`misc` flattens parameters. `checkpoint` recomputes activations. `model_parallel`, `pipe` and `moe` split one model
over devices. The private modules here are helpers that several of them share.
"""

from typing import TYPE_CHECKING

from compat._imports import mirror_fairscale

if TYPE_CHECKING:
    from compat.nn.checkpoint.checkpoint_activations import checkpoint_wrapper as checkpoint_wrapper
    from compat.nn.data_parallel.fully_sharded_data_parallel import FullyShardedDataParallel as FullyShardedDataParallel
    from compat.nn.data_parallel.sharded_ddp import ShardedDataParallel as ShardedDataParallel
    from compat.nn.misc.flatten_params_wrapper import FlattenParamsWrapper as FlattenParamsWrapper
    from compat.nn.moe.moe_layer import MOELayer as MOELayer
    from compat.nn.moe.top2gate import Top2Gate as Top2Gate
    from compat.nn.pipe.pipe import Pipe as Pipe
    from compat.nn.wrap.auto_wrap import auto_wrap as auto_wrap
    from compat.nn.wrap.auto_wrap import config_auto_wrap_policy as config_auto_wrap_policy
    from compat.nn.wrap.auto_wrap import default_auto_wrap_policy as default_auto_wrap_policy
    from compat.nn.wrap.auto_wrap import enable_wrap as enable_wrap
    from compat.nn.wrap.auto_wrap import wrap as wrap

mirror_fairscale(__name__)
