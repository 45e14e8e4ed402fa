"""The reading options, which the command line and the Python functions share."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

from compat.checkpoint.plain_model import PlainModel
from compat.checkpoint.tensors.dtypes import cast_target


@dataclass(frozen=True, kw_only=True)
class Reading:
    """A wrong argument raises TypeError or ValueError here, before any file can get the blame."""

    model: Any = None  # "FILE.py:NAME", "MODULE:NAME", a callable, what it would return, or a PlainModel
    key: str | None = None
    optimizer_key: str | None = None
    weights_only: bool = False
    dtype: Any = None
    tensor_parallel: str | os.PathLike[str] | dict[str, Any] | None = None
    keep_experts: bool = False

    def __post_init__(self) -> None:
        if not callable(self.model):
            self._require("model", (str, tuple, list, PlainModel), "a model, a callable or text like 'FILE.py:NAME'")
        self._require("key", (str,), "text such as 'nets.0'")
        self._require("optimizer_key", (str,), "text such as 'optimizers.0'")
        self._require("tensor_parallel", (str, os.PathLike, dict), "a family's name, a plan or the path of one")
        if self.dtype is not None:
            cast_target(self.dtype)

    def _require(self, option: str, kinds: tuple[type, ...], expected: str) -> None:
        value = getattr(self, option)
        if value is not None and not isinstance(value, kinds):
            raise TypeError(f"{option} must be {expected}, not {type(value).__name__}")

    def as_flags(self) -> Iterator[str]:
        """The options as words of a command, as far as a command can hold them."""
        for option in fields(self):
            flag, value = f"--{option.name.replace('_', '-')}", getattr(self, option.name)
            if option.name == "dtype" and value is not None:
                value = value if isinstance(value, str) else cast_target(value).name
            if value is True:
                yield flag
            elif isinstance(value, str | os.PathLike):
                text = os.fspath(value)
                yield from [f"{flag}={text}"] if text.startswith("-") else [flag, text]
