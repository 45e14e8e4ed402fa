"""The sharded optimizer, AdaScale and the gradient scalers."""

from typing import TYPE_CHECKING

from compat._imports import mirror_fairscale

if TYPE_CHECKING:
    from compat.optim.adascale import AdaScale as AdaScale
    from compat.optim.adascale import AdaScaleWrapper as AdaScaleWrapper
    from compat.optim.grad_scaler import GradScaler as GradScaler
    from compat.optim.oss import OSS as OSS

mirror_fairscale(__name__)
