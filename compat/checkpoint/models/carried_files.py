"""The files that come along as they are: a tokenizer of transformers, the chat template, and the model's own code."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from compat.checkpoint.contents.checkpoint import Checkpoint, Origin
from compat.checkpoint.errors import CheckpointError, DamagedError, MismatchError
from compat.checkpoint.models import config_files
from compat.checkpoint.models.config import Config
from compat.checkpoint.models.tokenizers.files import TIKTOKEN, TOKENIZER_FILES, VOCABULARY_FILES, token_count
from compat.checkpoint.stores import Location

TOKENIZER_CONFIG = "tokenizer_config.json"
_UNUSED_TOKENIZER_CONFIG = f"config/{TOKENIZER_CONFIG}"  # its key in `Origin.side_files`; it may hold a chat template
LLAMA_TYPES = ("llama", "mistral")  # whose tokenizer.model is as Meta's
_MOVE_IT = "Put this model's file in its place, or move it away to convert without it."
_SPARE_TOKENS = {"gemma3_text": 1}  # by model_type; the published tokenizer has the image's token too
_RELATIVE_IMPORT = re.compile(r"^\s*(?:from\s+\.(\w+)\s+import|from\s+\.\s+import\s+([\w, ]+))", re.MULTILINE)
_PROCESSOR = "processor_config.json"
_FILE_OF_PART = {
    **dict.fromkeys(("image_processor", "feature_extractor"), "preprocessor_config.json"),
    "video_processor": "video_preprocessor_config.json",
}
_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
_TOKENS_FOR_GENERATING = (*_SPECIAL_TOKENS, "forced_bos_token_id", "forced_eos_token_id")


def with_files_of_the_config(checkpoint: Checkpoint, beside_config: Mapping[str, Location]) -> Checkpoint:
    """Add the files beside a config that the user gave. They come after the source's own, and before a base's."""
    origin = checkpoint.origin
    configs = (config_files.CONFIG, config_files.PARAMS)  # the given one has been read already
    of_config = {name: path for name, path in beside_config.items() if name not in configs}
    of_source = {name: path for name, path in origin.side_files.items() if name not in origin.borrowed}
    of_base = {name: path for name, path in origin.side_files.items() if name in origin.borrowed}
    alone = replace(checkpoint, origin=replace(origin, side_files=of_source, borrowed=frozenset()))
    return with_borrowed(with_borrowed(alone, of_config), of_base)


def with_borrowed(checkpoint: Checkpoint, of_another: Mapping[str, Location]) -> Checkpoint:
    """Add the side files of a base or a config, without any that would override the source's tokenizer or template."""
    of_source, borrowed = checkpoint.origin.side_files, dict(of_another)
    left_out: set[str] = set()
    if _has_another_vocabulary(of_source, borrowed):
        left_out.update(TOKENIZER_FILES, (name for name in borrowed if name.startswith(config_files.SENTENCEPIECE)))
    if TOKENIZER_CONFIG in of_source:
        left_out.add("special_tokens_map.json")
    if borrowed and _PROCESSOR in of_source:  # 4.57 would prefer a borrowed file to the part that this one holds
        parts = config_files.read_object(of_source[_PROCESSOR]).keys() & _FILE_OF_PART.keys()
        left_out.update(_FILE_OF_PART[part] for part in parts)
    if borrowed and _has_chat_template(of_source):
        left_out.update(config_files.CHAT_TEMPLATES)
    elif TOKENIZER_CONFIG in borrowed and (TOKENIZER_CONFIG in left_out or TOKENIZER_CONFIG in of_source):
        borrowed[_UNUSED_TOKENIZER_CONFIG] = borrowed[TOKENIZER_CONFIG]
    files = {name: path for name, path in borrowed.items() if name not in left_out} | of_source
    names = checkpoint.origin.borrowed | (files.keys() - of_source.keys())
    return replace(checkpoint, origin=replace(checkpoint.origin, side_files=files, borrowed=frozenset(names)))


def _has_another_vocabulary(of_source: Mapping[str, Location], borrowed: Mapping[str, Location]) -> bool:
    """Whether the borrowed tokenizer has to stay out. A copy of its vocabulary, without settings, needs the rest."""
    if any(name.startswith(config_files.SENTENCEPIECE) for name in of_source):
        return True
    names = of_source.keys() & VOCABULARY_FILES
    if not names.issubset(borrowed) or not of_source.keys().isdisjoint(set(TOKENIZER_FILES) - names):
        return bool(names)
    return any(config_files.read_bytes(of_source[name]) != config_files.read_bytes(borrowed[name]) for name in names)


def _has_chat_template(files: Mapping[str, Location]) -> bool:
    return not files.keys().isdisjoint(config_files.CHAT_TEMPLATES) or bool(_template_in(files.get(TOKENIZER_CONFIG)))


def _template_in(tokenizer_config: Location | None) -> Any:
    """transformers 4 kept the chat template among the tokenizer's settings."""
    return None if tokenizer_config is None else config_files.read_object(tokenizer_config).get("chat_template")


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
    if isinstance(json.loads(files.get(TOKENIZER_CONFIG, b"{}")).get("extra_special_tokens"), list):
        checkpoint.findings.notice(
            "The tokenizer has its extra tokens as transformers 5 saves them, which 4.57 refuses."
        )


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
        if rows is not None and (problem := next(tokens_past(settings, rows), None)):
            raise MismatchError(f"cannot be this model's: {problem}", file=path, advice=_MOVE_IT)
        if changes := _changes_for_generating(config, settings, path.with_name(config_files.CONFIG)):
            files[config_files.GENERATION] = config_files.as_json(settings | changes)
    if _PROCESSOR in origin.borrowed:
        files[_PROCESSOR] = _without_the_sources_parts(origin, files[_PROCESSOR])
    if "additional_chat_templates" in origin.side_files:
        checkpoint.findings.drop("additional_chat_templates/", "an output has no folders; copy it yourself")
    return files


def _changes_for_generating(config: Config, settings: Mapping[str, Any], its_config: Location) -> dict[str, Any]:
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
    stated_ids, wanted_ids = (ids if isinstance(ids, list) else [ids] for ids in (stated, wanted))
    return any(number not in stated_ids for number in wanted_ids)


def _without_the_sources_parts(origin: Origin, processor: bytes) -> bytes:
    """A borrowed processor's settings. transformers prefers the parts that they hold to the source's own files."""
    settings = config_files.read_object(origin.side_files[_PROCESSOR])
    of_source = origin.side_files.keys() - origin.borrowed
    kept = {key: value for key, value in settings.items() if _FILE_OF_PART.get(key) not in of_source}
    return processor if kept == settings else config_files.as_json(kept)


def with_chat_template(checkpoint: Checkpoint, files: dict[str, bytes]) -> dict[str, bytes]:
    """An output's side files, and the template of a `tokenizer_config.json` that is not among them."""
    settings = json.loads(files.get(TOKENIZER_CONFIG, b"{}"))
    if not files.keys().isdisjoint(config_files.CHAT_TEMPLATES) or settings.get("chat_template"):
        return files
    side_files = checkpoint.origin.side_files
    template = _template_in(side_files.get(TOKENIZER_CONFIG)) or _template_in(side_files.get(_UNUSED_TOKENIZER_CONFIG))
    if isinstance(template, str):
        return files | {"chat_template.jinja": template.encode(errors="replace")}
    if template:
        checkpoint.findings.drop("chat_template", f"{TOKENIZER_CONFIG} has several; copy the one that you need")
    return files


def for_translated(checkpoint: Checkpoint, config: Config, rows: int) -> dict[str, bytes]:
    """`others` for a model whose config we derive. `generate` takes its special tokens only from its own file."""
    files = others(checkpoint, config, rows)
    if config_files.GENERATION in files:
        settings = json.loads(files[config_files.GENERATION])
        if lacking := {key: config[key] for key in _SPECIAL_TOKENS if key not in settings and config[key] is not None}:
            files[config_files.GENERATION] = config_files.as_json(settings | lacking)
    return files


def tokens_past(settings: Mapping[str, Any], rows: int) -> Iterator[str]:
    """Describe each token in the settings for generating that a model with so many rows does not have."""
    for key, value in settings.items():
        ids = value if isinstance(value, list) else [value]
        if key in ("bos_token_id", "eos_token_id") and any(type(number) is int and number >= rows for number in ids):
            yield f"its {key} is {value}, and the model has {rows:,} tokens"


def own_code(checkpoint: Checkpoint, config: Config) -> tuple[dict[str, bytes], list[str]]:
    """The Python files that `auto_map` names, with those that they import, and the names of any that are absent.

    They are only copied.
    """
    origin, maps = checkpoint.origin, [config["auto_map"]]
    for name in (TOKENIZER_CONFIG, "preprocessor_config.json", _PROCESSOR):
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
