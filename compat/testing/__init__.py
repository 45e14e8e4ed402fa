"""The regression kit: assertions that a migration changed nothing, and real ranks to run them on.

Start at `_kit/training.py` for `assert_same_training`. It shares `_snapshots`, `_comparison`, `_usage` and `_oracle`
with `python -m compat.migrate prove`. This is the only package that imports the real fairscale.
"""

from compat.testing._checkpoints import assert_same_checkpoint
from compat.testing._kit.training import assert_same_training
from compat.testing.ranks import RankError, run_ranks

__all__ = ["RankError", "assert_same_checkpoint", "assert_same_training", "run_ranks"]
