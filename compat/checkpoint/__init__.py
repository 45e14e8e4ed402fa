"""Convert, verify, load and save checkpoints.

    stores -> containers -> sources -> Checkpoint -> transforms, models -> outputs -> stores
                                            \\-> live: a running model

Start at `commands/conversion.py`, which calls each step in turn. `errors` has the refusals, and `options` declares each
option once. The public names below load on first use, so that converting never imports torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from compat.checkpoint.errors import (
    AmbiguousError,
    CheckpointError,
    DamagedError,
    DestinationError,
    InternalError,
    MismatchError,
    MissingError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from compat.checkpoint.commands.conversion import convert
    from compat.checkpoint.commands.description import inspect
    from compat.checkpoint.commands.finding import find
    from compat.checkpoint.commands.verification import verify
    from compat.checkpoint.live.load.loading import load
    from compat.checkpoint.live.load.storage_reader import FairscaleReader
    from compat.checkpoint.live.save.saving import save

_HOMES = {
    "convert": "commands.conversion",
    "find": "commands.finding",
    "inspect": "commands.description",
    "verify": "commands.verification",
    "load": "live.load.loading",
    "save": "live.save.saving",
    "FairscaleReader": "live.load.storage_reader",
}

__all__ = [
    "AmbiguousError",
    "CheckpointError",
    "DamagedError",
    "DestinationError",
    "FairscaleReader",
    "InternalError",
    "MismatchError",
    "MissingError",
    "UnsupportedError",
    "convert",
    "find",
    "inspect",
    "load",
    "save",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
