"""The reading options, which the command line and the Python functions share."""

import os
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Reading:
    model: Any = None  # "FILE.py:NAME", "MODULE:NAME", a callable, what it would return, or a PlainModel
    key: str | None = None
    optimizer_key: str | None = None
    weights_only: bool = False
    dtype: Any = None
    tensor_parallel: str | os.PathLike[str] | dict[str, Any] | None = None
    keep_experts: bool = False
