"""`python -m compat.migrate audit`: list what stands between a code base and plain torch. It never imports torch.

Start at `_findings.py`, which takes the files of `compat.migrate.scan`, and the advice from `compat._tables`.
"""

from compat.migrate.audit._command import add_arguments, run

__all__ = ["add_arguments", "run"]
