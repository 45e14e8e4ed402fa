"""Which side file counts where several folders have one: the source's, then that of `--config`, then the base's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from compat.checkpoint.contents.checkpoint import Checkpoint, Origin
from compat.checkpoint.models import config_files
from compat.checkpoint.models.tokenizers.files import TOKENIZER_CONFIG, TOKENIZER_FILES, VOCABULARY_FILES, settings_in
from compat.checkpoint.stores import Location

_FILE_OF_PART = {
    **dict.fromkeys(("image_processor", "feature_extractor"), "preprocessor_config.json"),
    "video_processor": "video_preprocessor_config.json",
}


def with_files_of_the_config(checkpoint: Checkpoint, beside_config: Mapping[str, Location]) -> Checkpoint:
    """Add the files beside a config that the user gave. They come after the source's own, and before a base's."""
    origin = checkpoint.origin
    configs = (config_files.CONFIG, config_files.PARAMS)  # the given one has been read already
    of_config = {name: path for name, path in beside_config.items() if name not in configs}
    of_source = {name: path for name, path in origin.side_files.items() if name not in origin.borrowed}
    of_base = {name: path for name, path in origin.side_files.items() if name in origin.borrowed}
    alone = replace(checkpoint, origin=replace(origin, side_files=of_source, borrowed=frozenset()))
    return with_borrowed(with_borrowed(alone, of_config), of_base)


def with_borrowed(checkpoint: Checkpoint, borrowed: Mapping[str, Location]) -> Checkpoint:
    """Add the side files of a base or a config, without any that would override the source's tokenizer or template."""
    of_source = checkpoint.origin.side_files
    left_out: set[str] = set()
    if _has_another_vocabulary(of_source, borrowed):
        left_out.update(TOKENIZER_FILES, (name for name in borrowed if name.startswith(config_files.SENTENCEPIECE)))
    if TOKENIZER_CONFIG in of_source:
        left_out.add("special_tokens_map.json")
    if borrowed and config_files.PROCESSOR in of_source:  # 4.57 would prefer a borrowed file to a part of this one
        parts = config_files.read_object(of_source[config_files.PROCESSOR]).keys() & _FILE_OF_PART.keys()
        left_out.update(_FILE_OF_PART[part] for part in parts)
    if borrowed and _has_chat_template(of_source):
        left_out.update(config_files.CHAT_TEMPLATES)
    files = {name: path for name, path in borrowed.items() if name not in left_out} | of_source
    unused = {name: path for name, path in borrowed.items() if name in TOKENIZER_FILES and files.get(name) != path}
    origin = replace(
        checkpoint.origin,
        side_files=files,
        borrowed=checkpoint.origin.borrowed.union(files.keys() - of_source.keys()),
        unused_tokenizer=unused or checkpoint.origin.unused_tokenizer,
    )
    return replace(checkpoint, origin=origin)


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


def with_chat_template(checkpoint: Checkpoint, files: dict[str, bytes]) -> dict[str, bytes]:
    """An output's side files, and the template of a `tokenizer_config.json` that is not among them."""
    if not files.keys().isdisjoint(config_files.CHAT_TEMPLATES) or settings_in(files).get("chat_template"):
        return files
    used, unused = checkpoint.origin.side_files, checkpoint.origin.unused_tokenizer
    template = _template_in(used.get(TOKENIZER_CONFIG)) or _template_in(unused.get(TOKENIZER_CONFIG))
    if isinstance(template, str):
        return files | {"chat_template.jinja": template.encode(errors="replace")}
    if template:
        checkpoint.findings.drop("chat_template", f"{TOKENIZER_CONFIG} has several; copy the one that you need")
    return files


def without_the_sources_parts(origin: Origin, processor: bytes) -> bytes:
    """A borrowed processor's settings. transformers prefers the parts that they hold to the source's own files."""
    settings = config_files.read_object(origin.side_files[config_files.PROCESSOR])
    of_source = origin.side_files.keys() - origin.borrowed
    kept = {key: value for key, value in settings.items() if _FILE_OF_PART.get(key) not in of_source}
    return processor if kept == settings else config_files.as_json(kept)
