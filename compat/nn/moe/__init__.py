"""A mixture of experts that are spread over ranks, as in GShard.

`top2gate.py` chooses each token's experts, and `moe_layer.py` sends the tokens to them and back.
"""

from typing import TYPE_CHECKING

from compat._imports import mirror_fairscale

if TYPE_CHECKING:
    from compat.nn.moe.moe_layer import MOELayer as MOELayer
    from compat.nn.moe.top2gate import Top2Gate as Top2Gate

mirror_fairscale(__name__)
