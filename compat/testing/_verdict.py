"""The tolerance and the form of a failure, which both assertions share."""

import math
from collections.abc import Sequence

from compat.checkpoint.errors import printable
from compat.checkpoint.tensors.compare import Tolerance

_MOST_LINES = 30


def tolerance_of(atol: float, rtol: float) -> Tolerance | None:
    """The tolerance that the options ask for, or None where the bits must be equal."""
    if not (0 <= atol < math.inf and 0 <= rtol < math.inf):
        raise ValueError(f"atol and rtol must be finite and not negative, not {atol} and {rtol}")
    return Tolerance(atol, rtol) if atol or rtol else None


def failure(headline: str, found: Sequence[str], advice: Sequence[str] = ()) -> AssertionError:
    rest = [f"and {len(found) - _MOST_LINES} more"] if len(found) > _MOST_LINES else []
    lines = [headline, *(f"  {line}" for line in [*found[:_MOST_LINES], *rest]), *advice]
    return AssertionError("\n".join(map(printable, lines)))
