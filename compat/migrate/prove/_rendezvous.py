"""Remove the files of `init_method="file://..."`, which only ranks that end by themselves remove.

The next run would take the dead ranks' addresses from such a file, and wait for them.
"""

import os
from pathlib import Path
from typing import Any

import torch.distributed as dist

from compat.migrate.prove._folder import RunFolder


def note_rendezvous_files(run: RunFolder) -> None:
    """Note from now on each file that a store of this process is the first to write to."""
    construct = dist.FileStore.__init__
    paths: list[str] = []

    def noting(store: dist.FileStore, file_name: str, *args: Any, **kwargs: Any) -> None:
        if not os.path.exists(file_name) or os.path.getsize(file_name) == 0:
            paths.append(os.path.abspath(file_name))
            run.write_note(f"rendezvous-{os.getpid()}", paths)
        construct(store, file_name, *args, **kwargs)

    dist.FileStore.__init__ = noting  # type: ignore[assignment,method-assign]


def remove_rendezvous_files(run: RunFolder) -> None:
    """Call this when all processes of the run have ended."""
    for note in run.path.glob("rendezvous-*.note"):
        for path in map(Path, run.note(note.stem)):
            if path.is_file():
                path.unlink()
