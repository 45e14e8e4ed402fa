"""Tell whether torchrun started this command on several ranks. It does not import torch."""

import os
import subprocess
import sys
from pathlib import Path

_LAUNCHERS = {"torchrun", "torch.distributed.run", "torch.distributed.launch"}


def started_this_process(module: str) -> bool:
    """Whether this process is `python -m module`, and one of several workers of torchrun.

    The environment does not tell: whatever one rank of a training job starts inherits it, and has no other ranks.
    """
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return False
    if not {module, f"-m{module}"} & set(sys.orig_argv):
        return False
    return any(os.path.basename(word) in _LAUNCHERS for word in _command_of(os.getppid())[:6])


def _command_of(pid: int) -> list[str]:
    try:
        if os.path.isdir("/proc/self"):
            return os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
        return subprocess.run(["ps", "-o", "command=", "-p", str(pid)], capture_output=True, text=True).stdout.split()
    except OSError:
        return []
