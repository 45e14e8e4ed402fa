"""What `inspect --all` and `convert --all` report."""

import enum
from dataclasses import dataclass
from typing import Any

from compat.checkpoint.commands.reports import Summary
from compat.checkpoint.containers.torch_file import NotACheckpointError
from compat.checkpoint.errors import CheckpointError, DamagedError, MissingError


class State(enum.Enum):
    """What became of one checkpoint of a run."""

    READABLE = "readable"
    CONVERTED = "converted"
    KEPT = "kept"  # its output was there, and verifies
    INCOMPLETE = "incomplete"
    DAMAGED = "damaged"
    REFUSED = "refused"

    @classmethod
    def after(cls, error: CheckpointError) -> "State":
        if isinstance(error, DamagedError | NotACheckpointError):
            return cls.DAMAGED
        return cls.INCOMPLETE if isinstance(error, MissingError) else cls.REFUSED


@dataclass(kw_only=True)
class Entry:
    """One checkpoint of a run. It has a summary or a refusal."""

    name: str
    source: str
    size: int  # of its files, in bytes
    step: int | None
    state: State
    destination: str | None = None
    summary: Summary | None = None
    refusal: dict[str, Any] | None = None

    @property
    def ok(self) -> bool:
        return self.refusal is None

    def to_dict(self) -> dict[str, Any]:
        fields = {"name": self.name, "source": self.source, "step": self.step, "size": self.size}
        fields |= {"state": self.state.value, "ok": self.ok}
        if self.destination is not None:
            fields["destination"] = self.destination
        return fields | (self.refusal or {}) | (self.summary.to_dict() if self.summary else {})


@dataclass(kw_only=True)
class RunReport:
    """All checkpoints of a run, and the files that are in none of them."""

    checkpoints: list[Entry]
    ignored_files: list[str]
    notices: list[str]
    next_step: str | None = None

    @property
    def ok(self) -> bool:
        return all(entry.ok for entry in self.checkpoints)

    def to_dict(self) -> dict[str, Any]:
        fields = {"checkpoints": [entry.to_dict() for entry in self.checkpoints], "ignored_files": self.ignored_files}
        return fields | {"notices": self.notices} | ({"next_step": self.next_step} if self.next_step else {})


def refusal_of(error: CheckpointError) -> dict[str, Any]:
    """A refusal as `--json` prints it. Unlike the error, it keeps nothing of the checkpoint alive."""
    parts = {"file": error.file, "cause": error.cause, "details": error.details, "next_step": error.advice}
    return {"error": str(error), "type": type(error).__name__, **parts}
