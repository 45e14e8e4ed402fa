"""Write a rewritten file back."""

import os
import stat
from pathlib import Path

from compat.checkpoint.errors import printable


def why_not_writable(path: Path, roots: list[Path]) -> str | None:
    """The reason to leave a file as it is, or None if it may be written."""
    target = path.resolve()
    if not any(target.is_relative_to(root.resolve()) for root in roots):
        return f"It links to {printable(target)}, outside the given paths. Name that file too."
    # The mode is the owner's wish, which holds for root as well.
    if not (target.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH) and os.access(target, os.W_OK)):
        return "It is read-only. Make it writable and run again."
    return None


def overwrite(path: Path, old: bytes, new: bytes) -> None:
    """Change a file in place, which keeps its links, owner and permissions."""
    try:
        with path.open("ab") as file:  # a full disk must show before any old byte is lost
            file.write(new[len(old) :])
    except OSError:
        os.truncate(path, len(old))
        raise
    with path.open("r+b") as file:
        file.write(new)
        file.truncate()
