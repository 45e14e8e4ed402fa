"""The files of a tokenizer in a model's folder, and how many tokens they give out."""

import json
import re
from collections.abc import Mapping
from typing import Any

TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("source.spm", "target.spm", "spm.model", "bpe.codes", "normalizer.json", "vocab-src.json", "vocab-tgt.json"),
)
TIKTOKEN = re.compile(rb"(\xef\xbb\xbf)?[A-Za-z0-9+/=]+ 0\r?\n")
_PIECE = 0x0A  # the tag of a piece in sentencepiece's protocol buffer: field 1, with a length


def count_pieces(data: bytes) -> int:
    """The number of pieces at the start of a sentencepiece model, or 0 for another file. Its settings follow them."""
    count = position = 0
    while position < len(data) and data[position] == _PIECE:
        length = shift = 0
        for byte in data[position + 1 : position + 6]:
            length, shift, position = length | (byte & 0x7F) << shift, shift + 7, position + 1
            if byte < 0x80:
                break
        count, position = count + 1, position + 1 + length
    return count if position < len(data) else 0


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
        return count_pieces(data) or None
    return 0 if data else None


def _ids_in(name: str, content: Mapping[str, Any]) -> list[int]:
    if name == "tokenizer.json":
        vocabulary = content["model"]["vocab"]
        ids = list(vocabulary.values()) if isinstance(vocabulary, dict) else list(range(len(vocabulary)))
        return ids + [token["id"] for token in content.get("added_tokens") or ()]
    if name == "tokenizer_config.json":
        return [int(number) for number in content.get("added_tokens_decoder") or ()]
    if name in ("vocab.json", "added_tokens.json"):
        return [number for number in content.values() if isinstance(number, int)]
    return []
