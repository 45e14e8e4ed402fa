"""The special tokens in `generation_config.json`, which have to be those of the model's config."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from compat.checkpoint.contents.checkpoint import Findings
from compat.checkpoint.errors import CheckpointError
from compat.checkpoint.models import config_files
from compat.checkpoint.models.config import Config
from compat.checkpoint.models.tokenizers.files import added_tokens, end_token, token_count
from compat.checkpoint.options import option
from compat.checkpoint.stores import Location

SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
_TOKENS_FOR_GENERATING = (*SPECIAL_TOKENS, "forced_bos_token_id", "forced_eos_token_id")


def changed_entries(config: Config, settings: Mapping[str, Any], its_config: Location) -> dict[str, Any]:
    """The entries to change in the settings for generating, which `generate` prefers to the config.

    They are what the user typed, and the tokens in which the output's config differs from the one beside them.
    """
    changes = {key: config[key] for key in sorted(config.typed) if key in settings or key in _TOKENS_FOR_GENERATING}
    with contextlib.suppress(CheckpointError):  # without that config, nothing shows that the file is outdated
        saved_with = config_files.read_object(its_config)
        for key in _TOKENS_FOR_GENERATING:
            is_changed = config[key] is not None and config[key] != saved_with.get(key)
            if is_changed and (settings.get(key) is None or lacks_token(settings, key, config[key])):
                changes[key] = config[key]
    return changes


def lacks_token(settings: Mapping[str, Any], key: str, wanted: Any) -> bool:
    """Whether the settings for generating name other tokens under this key, and not all the wanted ones."""
    stated = settings.get(key)
    if stated is None or wanted is None:
        return False
    return any(number not in _ids(stated) for number in _ids(wanted))


def _ids(value: Any) -> list[Any]:
    """A setting names one token, or a list of them."""
    return value if isinstance(value, list) else [value]


def tokens_past(settings: Mapping[str, Any], rows: int) -> Iterator[str]:
    """Describe each token in the settings for generating that a model with so many rows does not have."""
    for key, value in settings.items():
        ids = _ids(value)
        if key in ("bos_token_id", "eos_token_id") and any(type(number) is int and number >= rows for number in ids):
            yield f"its {key} is {value}, and the model has {rows:,} tokens"


def doubt_end_token(files: Mapping[str, bytes], config: Config, findings: Findings) -> None:
    """Say so if `generate` will not stop at the tokenizer's end token. A run may have changed only its tokenizer."""
    settings = json.loads(files[config_files.GENERATION]) if config_files.GENERATION in files else config.entries
    number = None if token_count("tokenizer.json", files.get("tokenizer.json", b"")) is None else _end_id(files)
    if lacks_token(settings, "eos_token_id", number):
        findings.assume(
            f"An answer ends with token {settings['eos_token_id']}, although the tokenizer's end token is {number}. If "
            f"the run trained with that, pass {option('config', {'eos_token_id': number})}."
        )


def _end_id(files: Mapping[str, bytes]) -> int | None:
    return added_tokens(files).get(end_token(files) or "")
