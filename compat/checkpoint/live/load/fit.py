"""What does not fit between a checkpoint and a model. It is all collected before anything is changed."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from compat.checkpoint.errors import listing

_MOST_SHOWN = 40

MISSING = "missing from the checkpoint"
UNEXPECTED = "unexpected, because the model lacks them"
MISSHAPEN = "of another shape or kind"
UNTIED = "tied in the model and different in the checkpoint"
MISSING_STATE = "missing from the saved optimizer"
UNEXPECTED_STATE = "unexpected state, because the optimizer lacks them"
OPTIMIZER = "optimizer"
EXPERTS = "experts"


@dataclass
class Fit:
    """One rank's findings. Ranks can hold different names, so a name is unexpected only if it is on all of them."""

    misfits: dict[str, list[str]] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def add(self, kind: str, *items: str) -> None:
        self.misfits.setdefault(kind, []).extend(items)


def describe(fits: Sequence[Fit]) -> list[str]:
    """A line for each kind of misfit."""
    lines = []
    for kind in (MISSING, UNEXPECTED, MISSHAPEN, UNTIED, MISSING_STATE, UNEXPECTED_STATE, OPTIMIZER, EXPERTS):
        by_rank = [fit.misfits.get(kind, []) for fit in fits]
        items = list(dict.fromkeys(itertools.chain(*by_rank)))
        if kind in (UNEXPECTED, UNEXPECTED_STATE):
            everywhere = set(items).intersection(*by_rank)
            items = [item for item in items if item in everywhere]
        if items and kind in (OPTIMIZER, EXPERTS):
            lines += [f"{kind}: {item}" for item in items[:_MOST_SHOWN]]
        elif items:
            lines.append(f"{kind}: {listing(items, _MOST_SHOWN)}")
    return lines
