"""The few of fairscale's internal helpers that other libraries import.

They are public here, and stand alone: for containers of tensors, process groups, gradients and torch's version.
"""

from typing import TYPE_CHECKING

from compat._imports import mirror_fairscale

if TYPE_CHECKING:
    from compat.internal.version import torch_version as torch_version

mirror_fairscale(__name__)
