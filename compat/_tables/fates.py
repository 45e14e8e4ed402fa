"""The rows of the argument tables."""

from enum import Enum
from typing import NamedTuple


class Fate(Enum):
    """What a shim does with one of fairscale's arguments."""

    MAPPED = "mapped"
    NO_EFFECT = "no effect"
    REFUSED = "refused"


class Argument(NamedTuple):
    """One row of a table: an argument's fate, and the guide's note on it."""

    fate: Fate
    note: str  # whole sentences: what it does now, why it no longer matters, or what to use instead
    harmless: tuple[object, ...] = ()  # values of a refused argument that ask for nothing, such as its default

    def refuses(self, value: object) -> bool:
        return self.fate is Fate.REFUSED and value not in self.harmless


# For each class or function, its arguments in the order of the signature.
Table = dict[str, dict[str, Argument]]


def mapped(note: str) -> Argument:
    """The row of an argument that does what it did in fairscale."""
    return Argument(Fate.MAPPED, note)


def no_effect(note: str) -> Argument:
    """The row of an argument that is accepted and ignored."""
    return Argument(Fate.NO_EFFECT, note)


def refused(note: str, *, unless: tuple[object, ...] = ()) -> Argument:
    """The row of an argument that raises, `unless` it has one of these values."""
    return Argument(Fate.REFUSED, note, unless)
