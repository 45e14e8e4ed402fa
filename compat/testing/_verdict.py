"""The tolerance and the form of a failure, which the assertions and `prove` share."""

import math
from collections.abc import Sequence

from compat.checkpoint.errors import printable
from compat.checkpoint.tensors.compare import Tolerance

__all__ = ["Tolerance", "failure", "shortened", "tolerance_of"]

_MOST_LINES = 30


def tolerance_of(atol: float, rtol: float) -> Tolerance | None:
    """The tolerance that the options ask for, or None where the bits must be equal."""
    if not (0 <= atol < math.inf and 0 <= rtol < math.inf):
        raise ValueError(f"atol and rtol must be finite and not negative, not {atol} and {rtol}")
    return Tolerance(atol, rtol) if atol or rtol else None


def shortened(differences: Sequence[str]) -> list[str]:
    """As many lines as a person will read, and the count of the rest."""
    if len(differences) <= _MOST_LINES:
        return list(differences)
    return [*differences[:_MOST_LINES], f"and {len(differences) - _MOST_LINES} more"]


def failure(headline: str, differences: Sequence[str], advice: Sequence[str] = ()) -> AssertionError:
    """The error of a failed assertion: a headline, the differences below it, and then the advice."""
    lines = [headline, *(f"  {line}" for line in shortened(differences)), *advice]
    return AssertionError("\n".join(map(printable, lines)))
