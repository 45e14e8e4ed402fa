"""The result of a proof, as text and as JSON."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


class ProofOutcome(enum.Enum):
    """The ways in which a proof can end. The value is `outcome` in `--json`."""

    SAME = "same"
    DIFFERENT = "different"
    NOT_REPEATABLE = "not repeatable"
    NOTHING_PROVED = "nothing proved"


@dataclass
class ProofVerdict:
    """What `prove` reports. Its fields are the keys in `--json`."""

    outcome: ProofOutcome
    message: str
    steps: int = 0  # how many were compared
    step: int | None = None  # the first that differs, from 0
    tensor: str | None = None  # the first parameter that differs
    differences: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what a pass assumed, or does not cover

    def lines(self) -> list[str]:
        differences = [f"  {line}" for line in self.differences]
        return [self.message, *differences, *self.advice, *(f"note: {note}" for note in self.notes)]

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if value is not None}
        return {"ok": self.outcome is ProofOutcome.SAME, **fields, "outcome": self.outcome.value}


class NothingProved(Exception):
    """A run cannot serve as evidence. The cause completes "Nothing was proved: ..."."""

    def __init__(self, cause: str, *advice: str, details: Sequence[str] = ()) -> None:
        super().__init__(cause)
        message = f"Nothing was proved: {cause}."
        self.verdict = ProofVerdict(
            ProofOutcome.NOTHING_PROVED, message, differences=list(details), advice=list(advice)
        )
