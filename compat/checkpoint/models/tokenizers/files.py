"""The files of a tokenizer in a model's folder, and how many tokens they give out."""

import json
import re
from collections.abc import Mapping
from typing import Any

from compat.checkpoint.models.tokenizers import sentencepiece_model

TOKENIZER_CONFIG = "tokenizer_config.json"
VOCABULARY_FILES = (
    *("tokenizer.json", "vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model", "spm.model"),
    *("sentencepiece.bpe.model", "sentencepiece.model", "spm_char.model", "source.spm", "target.spm", "bpe.codes"),
    *("vocab-src.json", "vocab-tgt.json", "target_vocab.json", "entity_vocab.json", "prophetnet.tokenizer"),
    *("emoji.json", "word_shape.json", "word_pronunciation.json", "byte_maps.json"),
)
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    *(TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json", "normalizer.json"),
    "tekken.json",  # a vocabulary, but one that only Mistral's own library reads
)
TIKTOKEN = re.compile(rb"(\xef\xbb\xbf)?[A-Za-z0-9+/=]+ 0\r?\n")


def count_lines(data: bytes) -> int:
    return sum(1 for line in data.splitlines() if line.strip())


def token_count(name: str, data: bytes) -> int | None:
    """How many rows an embedding needs for the ids in one file: 0 if it has none, and None if no tool can read it."""
    if name.endswith(".json"):
        try:
            return max(_ids_in(name, json.loads(data)), default=-1) + 1
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            return None
    if name == "vocab.txt" or TIKTOKEN.match(data):
        return count_lines(data) or None
    if name.endswith(".model"):
        model = sentencepiece_model.parse(data)
        return None if model is None else len(model.pieces)
    return 0 if data else None


def _ids_in(name: str, content: Mapping[str, Any]) -> list[int]:
    if name == "tokenizer.json":
        vocabulary = content["model"]["vocab"]
        ids = list(vocabulary.values()) if isinstance(vocabulary, dict) else list(range(len(vocabulary)))
        return ids + [token["id"] for token in content.get("added_tokens") or ()]
    if name == TOKENIZER_CONFIG:
        return [int(number) for number in content.get("added_tokens_decoder") or ()]
    if name in ("vocab.json", "added_tokens.json"):
        return [number for number in content.values() if isinstance(number, int)]
    return []


def settings_in(files: Mapping[str, bytes]) -> dict[str, Any]:
    """The entries of the tokenizer_config.json among an output's files. Empty if it has none."""
    return json.loads(files.get(TOKENIZER_CONFIG, b"{}"))


def end_token(files: Mapping[str, bytes]) -> str | None:
    """The text of the token with which a tokenizer ends an answer, if its settings state one."""
    return text_of(settings_in(files).get("eos_token"))


def text_of(token: Any) -> str | None:
    """The text of a token in a tokenizer's settings. Older releases saved it as an object."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def added_tokens(files: Mapping[str, bytes]) -> dict[str, int]:
    """The ids of the special and added tokens in tokenizer.json."""
    tokens = json.loads(files.get("tokenizer.json", b"{}")).get("added_tokens") or ()
    return {token.get("content"): token["id"] for token in tokens}


def extends(files: Mapping[str, bytes], plain: Mapping[str, bytes]) -> bool:
    """Whether a tokenizer has the ordinary tokens of a plain one, and other added tokens or another end token."""
    if any(token_count(name, data) is None for name, data in files.items() if name.endswith(".json")):
        return False
    added, plain_added = added_tokens(files), added_tokens(plain)
    if added == plain_added and end_token(files) in (None, end_token(plain)):
        return False
    special_ids = {*added.values(), *plain_added.values()}
    return _ordinary_tokens(files, special_ids) == _ordinary_tokens(plain, special_ids)


def _ordinary_tokens(files: Mapping[str, bytes], special_ids: set[int]) -> dict[str, int]:
    vocabulary = json.loads(files["tokenizer.json"])["model"]["vocab"]
    if not isinstance(vocabulary, dict):
        vocabulary = {str(piece): number for number, piece in enumerate(vocabulary)}  # a unigram's pieces and scores
    return {text: number for text, number in vocabulary.items() if number not in special_ids}
