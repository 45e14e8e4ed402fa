"""The options of the commands. Each is declared once, as a field of `Reading` or `Writing`.

The command line gets its flags from these fields, and a message names one with `option`, in the form that its reader
can pass:

    f"Pass {option('key', 'ema')}."    is    Pass --key ema.    or    Pass key='ema'.
"""

# ruff: noqa: RUF009  the calls in the defaults are dataclasses.field

import contextlib
import contextvars
import enum
import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from compat.checkpoint.descriptions.plain_model import PlainModel
from compat.checkpoint.policy import limits
from compat.checkpoint.tensors.dtypes import cast_target


class Takes(enum.Enum):
    """What follows an option's flag."""

    NOTHING = enum.auto()
    TEXT = enum.auto()
    NUMBER = enum.auto()
    TEXTS = enum.auto()  # the flag is repeated, and Python passes a list
    REPLACEMENTS = enum.auto()  # PATTERN=TEXT, repeated; Python passes a dict
    ENTRIES = enum.auto()  # KEY=JSON or a path, repeated; Python passes a dict or a path


class Option(NamedTuple):
    """An option, as the command line and the messages know it."""

    name: str
    takes: Takes
    metavar: str | None
    help: str
    default: Any

    @property
    def flag(self) -> str:
        """The flag of a switch that is on by default turns it off."""
        return f"--{'no-' if self.default is True else ''}{self.name.replace('_', '-')}"

    def words(self, value: Any) -> list[str]:
        """The words of a command that give the option this value. `...` stands for one that the user fills in."""
        if self.takes is Takes.NOTHING:
            return [] if value == self.default else [self.flag]
        if self.takes is Takes.ENTRIES and isinstance(value, Mapping):
            texts = [f"{key}={'VALUE' if entry is ... else json.dumps(entry)}" for key, entry in value.items()]
        elif self.takes is Takes.REPLACEMENTS:
            texts = [f"{pattern}={text}" for pattern, text in value.items()]
        elif self.takes is Takes.TEXTS:
            texts = list(value)
        else:
            texts = [os.fspath(value) if isinstance(value, os.PathLike) else str(value)]
        words = []
        for text in texts:
            words += [f"{self.flag}={text}"] if text.startswith("-") else [self.flag, text]
        return words


def _switch(help: str, *, default: bool = False) -> Any:
    return field(default=default, metadata={"takes": Takes.NOTHING, "metavar": None, "help": help})


def _value(metavar: str, help: str, takes: Takes = Takes.TEXT) -> Any:
    return field(default=None, metadata={"takes": takes, "metavar": metavar, "help": help})


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How to read a source. A wrong argument raises TypeError or ValueError here, before any file can get the blame."""

    model: Any = _value("FILE.py:NAME", "or MODULE:NAME; NAME() returns the plain model or (model, optimizer)")
    key: str | None = _value("PATH", "which model, where a file holds several, such as generator.weights")
    optimizer_key: str | None = _value("PATH", "which optimizer, where a file holds several")
    weights_only: bool = _switch("leave out the optimizer state")
    dtype: Any = _value("DTYPE", "cast floating-point weights to float64, float32, float16 or bfloat16")
    tensor_parallel: str | os.PathLike[str] | dict[str, Any] | None = _value(
        "llama|opt|PLAN.json", "how to merge tensor-parallel parts"
    )
    keep_experts: bool = _switch("keep every rank's experts, under names of their own")
    base: Any = _value("SOURCE", "the checkpoint that a fine-tune started from; it gives what the source lacks")
    partial: bool = _switch("take the files as they are, although they show that the model has more")
    checklist: bool = _switch("pass over Meta's checklist.chk, because it is stale or to save its time", default=True)
    include: Sequence[str] | None = _value("GLOB", "keep only the tensors whose names in the source match", Takes.TEXTS)
    exclude: Sequence[str] | None = _value("GLOB", "leave out the tensors whose names in the source match", Takes.TEXTS)
    rename: Mapping[str, str] | None = _value(
        "PATTERN=TEXT", "replace a regular expression at the start of names", Takes.REPLACEMENTS
    )

    def __post_init__(self) -> None:
        if not callable(self.model):
            self._require("model", (str, tuple, list, PlainModel), "a model, a callable or text like 'FILE.py:NAME'")
        self._require("key", (str,), "text such as 'nets.0'")
        self._require("optimizer_key", (str,), "text such as 'optimizers.0'")
        self._require("tensor_parallel", (str, os.PathLike, dict), "a family's name, a plan or the path of one")
        self._require("base", (str, os.PathLike, list, tuple), "a source, such as a folder")
        if self.dtype is not None:
            cast_target(self.dtype)
        for name in ("include", "exclude"):
            self._require(name, (list, tuple), "a list of patterns, such as ['encoder.*']")
            if not all(isinstance(pattern, str) for pattern in getattr(self, name) or ()):
                raise TypeError(f"the patterns of {name} must be text")
        self._require("rename", (Mapping,), "a dict such as {'backbone.': ''}")
        for pattern, text in (self.rename or {}).items():
            _require_substitution(pattern, text)

    @property
    def changes_names(self) -> bool:
        return bool(self.include or self.exclude or self.rename)

    def with_all_names(self) -> "Reading":
        """The options without those that choose and rename."""
        return replace(self, include=None, exclude=None, rename=None)

    def _require(self, name: str, kinds: tuple[type, ...], expected: str) -> None:
        value = getattr(self, name)
        if value is not None and not isinstance(value, kinds):
            raise TypeError(f"{name} must be {expected}, not {type(value).__name__}")

    def as_flags(self) -> list[str]:
        """The options as words of a command, as far as a command can hold them: a callable or a plan's dict cannot."""
        words = []
        for declared in options_of(Reading):
            value = getattr(self, declared.name)
            if declared.name == "dtype" and value is not None and not isinstance(value, str):
                value = cast_target(value).name
            if value is not None and (declared.takes is not Takes.TEXT or isinstance(value, str | os.PathLike)):
                words += declared.words(value)
        return words


def _require_substitution(pattern: object, text: object) -> None:
    if not isinstance(pattern, str) or not isinstance(text, str):
        raise TypeError("the patterns and replacements of rename must be text")
    try:
        re.sub(pattern, text, "")
    except (re.error, IndexError) as error:
        raise ValueError(f"{option('rename')} cannot replace {pattern!r} with {text!r}: {error}") from None


@dataclass(frozen=True, kw_only=True)
class Writing:
    """How to write an output. Each format names the options that it takes, besides `format` and `overwrite`."""

    format: str | None = _value("FORMAT", "default: by the suffix of DEST, and dcp without a known one")
    keep_layout: bool = _switch("keep the source's own envelope, for the framework that wrote it")
    max_shard_size: Any = _value("SIZE", "write a folder of safetensors files of at most this size, such as 5GB")
    bare: bool = _switch("only the weights, as a stock save of the state dict has them")
    parts: int | None = _value("N", "cut into N tensor-parallel parts, for meta or the source's envelope", Takes.NUMBER)
    config: Any = _value("KEY=VALUE|PATH", "the output's config, or entries that override the derived", Takes.ENTRIES)
    overwrite: bool = _switch("replace the checkpoint at DEST once the new one is complete")

    def __post_init__(self) -> None:
        if self.parts is not None and (type(self.parts) is not int or not 0 < self.parts <= limits.RANKS):
            raise ValueError(f"{option('parts')} must be a number from 1 to {limits.RANKS:,}")
        if self.keep_layout and self.bare:
            raise ValueError(f"{option('bare')} leaves out the envelope that {option('keep_layout')} keeps")


def options_of(holder: type[Reading | Writing]) -> list[Option]:
    return [Option(member.name, default=member.default, **member.metadata) for member in fields(holder)]


OPTIONS = {declared.name: declared for declared in (*options_of(Reading), *options_of(Writing))}


class Caller(enum.Enum):
    """Who reads the messages."""

    SHELL = enum.auto()
    PYTHON = enum.auto()
    LOAD = enum.auto()  # its `model` is the live one, so it calls that option `saved_model`


_CALLER = contextvars.ContextVar("caller", default=Caller.PYTHON)


@contextlib.contextmanager
def called_from(caller: Caller) -> Iterator[None]:
    token = _CALLER.set(caller)
    try:
        yield
    finally:
        _CALLER.reset(token)


def option(name: str, value: Any = None) -> str:
    """An option for a message, alone or with a value. Call it when the message is needed, and never on import."""
    declared, caller = OPTIONS[name], _CALLER.get()
    if declared.takes is Takes.NOTHING:
        value = not declared.default
    if caller is Caller.SHELL:
        return declared.flag if value is None else shlex.join(declared.words(value))
    keyword = "saved_model" if caller is Caller.LOAD and name == "model" else name
    return f"{keyword}=" if value is None else f"{keyword}={_in_python(value)}"


def value_of_option(text: str) -> str:
    """Text for a message, quoted so that its reader can paste it behind an option."""
    is_one_word = shlex.quote(text) == text
    return shlex.quote(text) if is_one_word or _CALLER.get() is Caller.SHELL else repr(text)


def _in_python(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_in_python(entry)}" for key, entry in value.items()) + "}"
    return "..." if value is ... else repr(value)
