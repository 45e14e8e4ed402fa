"""Skip connections for a Sequential, in a Pipe or outside: one layer stashes a tensor, and a later one pops it.

`skippable.py` has the decorator and its two commands. `tracker.py` holds the tensors on their way, and
`namespace.py` keeps skips of the same name apart.
"""

from typing import TYPE_CHECKING

from compat._imports import mirror_fairscale

if TYPE_CHECKING:
    from compat.nn.pipe.skip.namespace import Namespace
    from compat.nn.pipe.skip.skippable import pop, skippable, stash, verify_skippables

__all__ = ["Namespace", "pop", "skippable", "stash", "verify_skippables"]

mirror_fairscale(__name__)
