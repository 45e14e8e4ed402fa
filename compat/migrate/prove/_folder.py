"""The folder through which `prove` and the processes of one run talk to each other."""

import enum
import fcntl
import json
import os
from pathlib import Path
from typing import Any

import torch

from compat.testing._snapshots.format import Moment, Snapshot
from compat.testing._usage import FAIRSCALE, SHIMS

START = -1  # in place of a step's index: the moment before the first step


class Side(enum.Enum):
    """What a run trains on. The value is its name in messages."""

    FAIRSCALE = "fairscale"
    SHIMS = "compat"
    NATIVE = "plain torch"

    @property
    def library(self) -> str | None:
        """The library that the run has to use, and the only one that it may use."""
        return {Side.FAIRSCALE: FAIRSCALE, Side.SHIMS: SHIMS}.get(self)


def snapshot_name(rank: int, step: int) -> str:
    """The name of a snapshot's file, which a recording keeps too."""
    return f"rank{rank}-start.pt" if step == START else f"rank{rank}-step{step}.pt"


class RunFolder:
    """`prove` writes the plan. The run's processes add snapshots and notes, by renames, so none is seen in part."""

    def __init__(self, path: Path) -> None:
        self.path = path
        plan = json.loads((path / "plan.json").read_text())
        self.side, self.steps = Side(plan["side"]), plan["steps"]
        self.is_seeded = plan["is_seeded"]  # whether `prove` seeds its processes

    @classmethod
    def create(cls, path: Path, side: Side, steps: int, *, is_seeded: bool = True) -> "RunFolder":
        path.mkdir()
        (path / "plan.json").write_text(json.dumps({"side": side.value, "steps": steps, "is_seeded": is_seeded}))
        return cls(path)

    def write_note(self, name: str, content: Any) -> None:
        """Leave a fact for `prove`, such as "world size", "error", or under a library's name its first use."""
        draft = self.path / f"{os.getpid()}.draft"
        draft.write_text(json.dumps(content))
        draft.replace(self.path / f"{name}.note")

    def note(self, name: str) -> Any:
        path = self.path / f"{name}.note"
        return json.loads(path.read_text()) if path.exists() else None

    def claim(self, rank: int) -> bool:
        """Take a rank for as long as this process lives. It is False if another process has it."""
        descriptor = os.open(self.path / f"rank{rank}.lock", os.O_WRONLY | os.O_CREAT)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        (self.path / f"{os.getpid()}.rank").touch()
        return True

    def ranks_processes(self) -> set[int]:
        """The ids of the processes that have claimed a rank."""
        return {int(path.stem) for path in self.path.glob("*.rank")}

    def endings(self) -> dict[int, str | None]:
        """By id, the Python processes that have ended by themselves, in that order, each with its failure or None."""
        paths = sorted(self.path.glob("*.ending"), key=lambda path: path.stat().st_mtime_ns)
        return {int(path.stem): json.loads(path.read_text()) for path in paths}

    def write_snapshot(self, rank: int, step: int, snapshot: Snapshot) -> None:
        draft = self.path / f"rank{rank}.draft"
        with open(draft, "wb") as file:
            torch.save(snapshot, file)
        draft.replace(self.path / snapshot_name(rank, step))

    def moment(self, step: int) -> Moment:
        paths = [self.path / snapshot_name(rank, step) for rank in range(self.world_size)]
        return [torch.load(path, weights_only=True, mmap=True) for path in paths]

    @property
    def world_size(self) -> int:
        """The number of ranks. Until one of them steps, it is 0."""
        return self.note("world size") or 0

    @property
    def has_python_started(self) -> bool:
        """Whether any process has run `_site/sitecustomize.py`."""
        return (self.path / "started").exists()

    def steps_of(self, rank: int) -> int:
        """How many steps a rank has taken."""
        count = 0
        while (self.path / snapshot_name(rank, count)).exists():
            count += 1
        return count

    def steps_by_rank(self) -> list[int]:
        return [self.steps_of(rank) for rank in range(self.world_size)]

    def forbidden_use(self) -> tuple[str, str] | None:
        """A library that the run used and should not have, and the first thing that it used of it."""
        for library in (FAIRSCALE, SHIMS):
            if library != self.side.library and (name := self.note(library)):
                return library, name
        return None
