"""The sharded optimizer, AdaScale and the gradient scalers.

Start with `oss.py`, `adascale.py` or `grad_scaler.py`. The private modules are the parts of OSS, except
`_gradient_noise.py`, which is AdaScale's, and `_clipping.py`, which FullyShardedDataParallel uses too.
"""

from typing import TYPE_CHECKING

from compat._imports import mirror_fairscale

if TYPE_CHECKING:
    from compat.optim.adascale import AdaScale as AdaScale
    from compat.optim.adascale import AdaScaleWrapper as AdaScaleWrapper
    from compat.optim.grad_scaler import GradScaler as GradScaler
    from compat.optim.oss import OSS as OSS

mirror_fairscale(__name__)
