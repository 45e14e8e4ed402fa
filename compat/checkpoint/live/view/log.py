"""Notices for a running program, which gets no report."""

import logging
from collections.abc import Iterable

from compat.checkpoint.errors import abridged, printable

_logger = logging.getLogger("compat.checkpoint")


def log(checkpoint: object, notices: Iterable[str]) -> None:
    """Send each notice about a checkpoint to the logger `compat.checkpoint`, once."""
    for notice in dict.fromkeys(notices):
        _logger.warning("%s: %s", printable(checkpoint), abridged(printable(notice)))
