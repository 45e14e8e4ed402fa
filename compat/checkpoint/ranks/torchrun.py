"""Tell whether torchrun started this command on several ranks. It does not import torch."""

import os
import sys
from pathlib import Path

_OF_ONE_WORKER = ("TORCHELASTIC_RUN_ID", "RANK")


def started_this_process(module: str) -> bool:
    """Whether this process is `python -m module`, and one of several workers of torchrun.

    The environment alone does not tell: whatever one rank of a training job starts inherits it, and has no other
    ranks. But torchrun gives each worker a session of its own, and variables that torchrun itself does not have.
    """
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return False
    if not {module, f"-m{module}"} & set(sys.orig_argv):
        return False
    leads_a_session = hasattr(os, "getsid") and os.getsid(0) == os.getpid()
    return leads_a_session and not _is_inherited_from(os.getppid())


def _is_inherited_from(pid: int) -> bool:
    """Whether a process was started as this very worker. Only Linux shows that."""
    try:
        theirs = set(os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0"))
    except OSError:
        return os.path.isdir("/proc/self")  # another user's process, such as the one that adopts an orphan
    return all(f"{name}={os.environ.get(name)}" in theirs for name in _OF_ONE_WORKER)
