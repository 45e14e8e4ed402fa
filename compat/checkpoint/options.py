"""The reading options, which the command line and the Python functions share."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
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
    include: Sequence[str] | None = None  # globs, on the names in the source
    exclude: Sequence[str] | None = None
    rename: Mapping[str, str] | None = None  # from a regular expression for the start of a name to its replacement

    def __post_init__(self) -> None:
        if not callable(self.model):
            self._require("model", (str, tuple, list, PlainModel), "a model, a callable or text like 'FILE.py:NAME'")
        self._require("key", (str,), "text such as 'nets.0'")
        self._require("optimizer_key", (str,), "text such as 'optimizers.0'")
        self._require("tensor_parallel", (str, os.PathLike, dict), "a family's name, a plan or the path of one")
        if self.dtype is not None:
            cast_target(self.dtype)
        for option in ("include", "exclude"):
            self._require(option, (list, tuple), "a list of patterns, such as ['encoder.*']")
            if not all(isinstance(pattern, str) for pattern in getattr(self, option) or ()):
                raise TypeError(f"the patterns of {option} must be text")
        self._require("rename", (Mapping,), "a dict such as {'backbone.': ''}")
        for pattern, text in (self.rename or {}).items():
            _require_substitution(pattern, text)

    @property
    def changes_names(self) -> bool:
        return bool(self.include or self.exclude or self.rename)

    def with_all_names(self) -> "Reading":
        """The options without those that choose and rename."""
        return replace(self, include=None, exclude=None, rename=None)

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
            if option.name == "rename" and value is not None:
                value = [f"{pattern}={text}" for pattern, text in value.items()]
            if value is True:
                yield flag
            is_repeated = option.name in ("include", "exclude", "rename")
            for own in (value or ()) if is_repeated else [value]:
                if isinstance(own, str | os.PathLike):
                    text = os.fspath(own)
                    yield from [f"{flag}={text}"] if text.startswith("-") else [flag, text]


def _require_substitution(pattern: object, text: object) -> None:
    if not isinstance(pattern, str) or not isinstance(text, str):
        raise TypeError("the patterns and replacements of rename must be text")
    try:
        re.sub(pattern, text, "")
    except (re.error, IndexError) as error:
        raise ValueError(f"--rename cannot replace {pattern!r} with {text!r}: {error}") from None
