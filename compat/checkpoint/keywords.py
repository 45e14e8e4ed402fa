"""Messages name options by their flags. A caller in Python gets them with the keywords that it can pass."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from compat.checkpoint.errors import CheckpointError

_SWITCHES = ("weights-only", "keep-experts", "keep-layout", "overwrite", "bare")
_WITH_A_VALUE = (
    *("model", "key", "optimizer-key", "tensor-parallel", "dtype", "include", "exclude", "rename"),
    *("format", "max-shard-size", "config", "parts"),
)
# A word after a flag is its value only where it ends the phrase, as in "pass --key ema." and not in "pass --key to".
_VALUE = r"(?:'[^']*'|\"'\"|[\w@%+=:,./-])+?(?=[;)]|[.,]?$|[.,] )"
_OPTION = re.compile(
    rf"(?<![^\s(])--(?:(?P<switch>{'|'.join(_SWITCHES)})|(?P<flag>{'|'.join(_WITH_A_VALUE)})(?: (?P<value>{_VALUE}))?)"
    r"(?![\w-])"
)


def with_keywords(text: str, model: str = "model") -> str:
    """The text with keywords for flags. `model` is the caller's keyword for `--model`."""

    def keyword(match: re.Match[str]) -> str:
        name = (match["switch"] or match["flag"]).replace("-", "_")
        if match["switch"]:
            return f"{name}=True"
        value = _in_python(name, shlex.split(match["value"])[0]) if match["value"] else ""
        return f"{model if name == 'model' else name}={value}"

    return _OPTION.sub(keyword, text)


def _in_python(name: str, value: str) -> str:
    if name == "rename" or (name == "config" and "=" in value):
        key, _, text = value.rpartition("=")
        spelled = {"VALUE": "...", "null": "None", "false": "False", "true": "True"}.get(text, repr(text))
        return f"{{{key!r}: {spelled}}}"
    if name == "parts" and value.isdecimal():
        return value
    return repr([value] if name in ("include", "exclude") else value)


@contextmanager
def in_refusals(model: str = "model") -> Iterator[None]:
    """Use keywords in the refusals that come out of a public function, and in its objections to arguments."""
    try:
        yield
    except CheckpointError as error:
        error.cause, error.advice = with_keywords(error.cause, model), with_keywords(error.advice, model)
        error.args = (error.cause,)
        raise
    except ValueError as error:
        if type(error) is ValueError:
            error.args = (with_keywords(str(error), model),)
        raise
