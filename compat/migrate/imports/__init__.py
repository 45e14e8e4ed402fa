"""`python -m compat.migrate imports`: turn a code base's fairscale imports into compat's. It never imports torch.

Start at `_revisions.py`, which takes the files of `compat.migrate.scan`, and decides what changes and what is reported.
"""

from compat.migrate.imports._command import add_arguments, run

__all__ = ["add_arguments", "run"]
