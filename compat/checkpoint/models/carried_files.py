"""The files that come along as they are: a tokenizer of transformers, the chat template, and the model's own code."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import DamagedError, MismatchError
from compat.checkpoint.models import borrowed_files, config_files, generation
from compat.checkpoint.models.config import Config
from compat.checkpoint.models.tokenizers.files import (
    TIKTOKEN,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    added_tokens,
    extends,
    settings_in,
    text_of,
    token_count,
)
from compat.checkpoint.stores import Location

LLAMA_TYPES = ("llama", "mistral")  # whose tokenizer.model is as Meta's
_MOVE_IT = "Put this model's file in its place, or move it away to convert without it."
_SPARE_TOKENS = {"gemma3_text": 1}  # by model_type; the published tokenizer has the image's token too
_RELATIVE_IMPORT = re.compile(r"^\s*(?:from\s+\.(\w+)\s+import|from\s+\.\s+import\s+([\w, ]+))", re.MULTILINE)


def has_tokenizer_of_transformers(checkpoint: Checkpoint) -> bool:
    """Whether the side files make a whole tokenizer. From settings alone, transformers 5 builds one without words."""
    names = checkpoint.origin.side_files.keys()
    return "tokenizer.json" in names or (TOKENIZER_CONFIG in names and not names.isdisjoint(VOCABULARY_FILES))


def has_tokenizer_beside_the_weights(checkpoint: Checkpoint) -> bool:
    """Whether that tokenizer is the source's own. One from the folder of a config may be another model's."""
    origin = checkpoint.origin
    path = origin.side_files.get("tokenizer.json") or origin.side_files.get(TOKENIZER_CONFIG)
    folders = {file.absolute().parent for file in origin.files}
    return path is not None and path.absolute().parent in folders and has_tokenizer_of_transformers(checkpoint)


def tokenizer(checkpoint: Checkpoint, config: Config, rows: int | None, has_own_code: bool = False) -> dict[str, bytes]:
    """The files of a tokenizer of transformers, to be copied. `rows` are those of the embedding, if known."""
    origin = checkpoint.origin
    paths = {}
    for name, path in sorted(origin.side_files.items()):
        if name in TOKENIZER_FILES or (has_own_code and name.endswith(".tiktoken")):
            paths[name] = path
    files = config_files.copied(origin, paths)
    if not has_own_code:  # its own code may read any form
        _require_fitting(files, paths, config, rows)
    if TIKTOKEN.match(files.get(config_files.SENTENCEPIECE, b"")) and "tokenizer.json" in files:
        del files[config_files.SENTENCEPIECE]
        why = "other tools take this name for a sentencepiece model, and tokenizer.json has the same tokens"
        checkpoint.findings.drop(config_files.SENTENCEPIECE, why)
    if not files:
        checkpoint.findings.notice("There is no tokenizer beside the weights or the config, so the output has none.")
    elif not has_own_code:
        _notice_settings_of_5(checkpoint, files)
        _notice_lacking_files(checkpoint, config, files)
    return files


def extension_or(written: dict[str, bytes], checkpoint: Checkpoint, config: Config, rows: int) -> dict[str, bytes]:
    """The tokenizer that was written, unless a base or a config has the same one with other special tokens.

    A chat model's folder adds or renames tokens, and its template needs them. A `tokenizer.model` records none.
    """
    paths = checkpoint.origin.unused_tokenizer
    if "tokenizer.json" not in paths:
        return written
    lent = config_files.copied(checkpoint.origin, paths)
    if not extends(lent, written):
        return _with_padding_of(paths.get(TOKENIZER_CONFIG), written)
    _require_fitting(lent, paths, config, rows)
    _notice_settings_of_5(checkpoint, lent)
    checkpoint.findings.assume(
        f"The tokenizer is {paths['tokenizer.json']}, which has the source's vocabulary and other special tokens."
    )
    if TIKTOKEN.match(lent.get(config_files.SENTENCEPIECE, b"")):
        del lent[config_files.SENTENCEPIECE]
    return lent


def _with_padding_of(lent_settings: Location | None, written: dict[str, bytes]) -> dict[str, bytes]:
    """The written tokenizer, which pads as a base's or a config's does if it has that token."""
    lent = {} if lent_settings is None else config_files.read_object(lent_settings)
    token = text_of(lent.get("pad_token"))
    if token is None or token not in added_tokens(written):
        return written
    padding = {"pad_token": token}
    if lent.get("padding_side") in ("left", "right"):
        padding["padding_side"] = lent["padding_side"]
    return written | {TOKENIZER_CONFIG: config_files.as_json(settings_in(written) | padding)}


def _require_fitting(
    files: Mapping[str, bytes], paths: Mapping[str, Location], config: Config, rows: int | None
) -> None:
    for name, data in files.items():
        count = token_count(name, data)
        if count is None:
            raise DamagedError(
                "is no file that a tokenizer can read, or is truncated", file=paths[name], advice=_MOVE_IT
            )
        if rows is not None and count > rows + _SPARE_TOKENS.get(config["model_type"], 0):
            raise wrong_size(paths[name], count, rows)


def _notice_settings_of_5(checkpoint: Checkpoint, files: Mapping[str, bytes]) -> None:
    settings = settings_in(files)
    if isinstance(settings.get("extra_special_tokens"), list) or settings.get("tokenizer_class") == "TokenizersBackend":
        checkpoint.findings.notice("The tokenizer's settings are those of transformers 5, and 4.57 refuses them.")


def _notice_lacking_files(checkpoint: Checkpoint, config: Config, files: Mapping[str, bytes]) -> None:
    if files.keys().isdisjoint((*VOCABULARY_FILES, "tekken.json")):
        checkpoint.findings.notice(
            "The tokenizer has settings and no vocabulary. Unless it works on bytes, put its other files beside them."
        )
    elif TOKENIZER_CONFIG not in files:
        checkpoint.findings.assume(
            f"The tokenizer has no {TOKENIZER_CONFIG}, so it runs with its class's settings, such as lower case for "
            "BERT. If it had others, put that file beside it."
        )
    elif config["model_type"] in LLAMA_TYPES and config_files.SENTENCEPIECE in files and "tokenizer.json" not in files:
        checkpoint.findings.notice(
            "The tokenizer has no tokenizer.json, without which transformers 5 cuts runs of spaces wrongly. Run it on "
            f"4.57, or leave only {config_files.SENTENCEPIECE} of its files beside the weights, and convert again."
        )


def wrong_size(path: Location, count: int, rows: int) -> MismatchError:
    cause = f"cannot be this model's tokenizer: it has {count:,} tokens, and the embedding {rows:,} rows"
    return MismatchError(cause, file=path, advice=_MOVE_IT)


def others(checkpoint: Checkpoint, config: Config, rows: int | None) -> dict[str, bytes]:
    """The other files to be copied: the settings for generating, the chat template, and those of a processor."""
    origin = checkpoint.origin
    files = config_files.copied(origin, {name: origin.side_files.get(name) for name in config_files.OTHER_FILES})
    if (path := origin.side_files.get(config_files.GENERATION)) is not None:
        settings = config_files.read_object(path)
        if rows is not None and (problem := next(generation.tokens_past(settings, rows), None)):
            raise MismatchError(f"cannot be this model's: {problem}", file=path, advice=_MOVE_IT)
        if changes := generation.changed_entries(config, settings, path.with_name(config_files.CONFIG)):
            files[config_files.GENERATION] = config_files.as_json(settings | changes)
    if config_files.PROCESSOR in origin.borrowed:
        files[config_files.PROCESSOR] = borrowed_files.without_the_sources_parts(origin, files[config_files.PROCESSOR])
    if "additional_chat_templates" in origin.side_files:
        checkpoint.findings.drop("additional_chat_templates/", "an output has no folders; copy it yourself")
    return files


def for_translated(checkpoint: Checkpoint, config: Config, rows: int) -> dict[str, bytes]:
    """`others` for a model whose config we derive. `generate` takes its special tokens only from its own file."""
    files = others(checkpoint, config, rows)
    if config_files.GENERATION in files:
        settings = json.loads(files[config_files.GENERATION])
        unstated = [key for key in generation.SPECIAL_TOKENS if key not in settings]
        if lacking := {key: config[key] for key in unstated if config[key] is not None}:
            files[config_files.GENERATION] = config_files.as_json(settings | lacking)
    return files


def own_code(checkpoint: Checkpoint, config: Config) -> tuple[dict[str, bytes], list[str]]:
    """The Python files that `auto_map` names, with those that they import, and the names of any that are absent.

    They are only copied.
    """
    origin, maps = checkpoint.origin, [config["auto_map"]]
    for name in (TOKENIZER_CONFIG, "preprocessor_config.json", config_files.PROCESSOR):
        if name in origin.side_files:
            maps.append(config_files.read_object(origin.side_files[name]).get("auto_map"))
    named = [f"{text.partition('.')[0]}.py" for text in _texts_in(maps) if "--" not in text]  # those are on the Hub
    files: dict[str, bytes] = {}
    pending = list(named)
    while pending:
        name = pending.pop()
        if name not in files and name in origin.side_files:
            files[name] = config_files.read_bytes(config_files.taken(origin, origin.side_files[name]))
            for module, modules in _RELATIVE_IMPORT.findall(files[name].decode(errors="replace")):
                pending += [f"{word}.py" for word in re.findall(r"\w+", module or modules)]
    return dict(sorted(files.items())), sorted(set(named) - files.keys())


def _texts_in(value: Any, depth: int = 4) -> Iterator[str]:
    """The strings in nested lists and dicts."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list) and depth:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item, depth - 1)
