"""`python -m compat.migrate prove`: run a user's command on fairscale and on its successor, and compare the steps.

Start at `_proof.py`. `_launch.py` starts a run, and `_site` brings `_watcher.py` into each of its processes. The two
ends meet in a `RunFolder`. The snapshots and their comparison are those of `compat.testing`.
"""

from compat.migrate.prove._command import add_arguments, run

__all__ = ["add_arguments", "run"]
