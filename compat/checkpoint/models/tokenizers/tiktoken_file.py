"""Write a tiktoken file as the tokenizer.json that transformers reads. It needs neither library."""

import base64
import binascii
import io
from collections.abc import Iterator
from typing import Any

from compat.checkpoint.errors import DamagedError
from compat.checkpoint.models.tokenizers import tokenizer_json
from compat.checkpoint.models.tokenizers.tokenizer_json import BYTE_LEVEL, Frame
from compat.checkpoint.stores import Location

_LONGEST_TOKEN = 1024
# Byte-level BPE spells each byte as a visible character: itself where it is one, and otherwise one from U+0100 on.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_SPELLING = {byte: 0x100 + position for position, byte in enumerate(_INVISIBLE)}


def as_tokenizer_json(data: bytes, words: str, special_tokens: list[str], path: Location) -> bytes:
    """The content of tokenizer.json for a tiktoken file.

    `words` is the pattern that cuts text into words before bytes are merged, which the file does not hold.
    `special_tokens` follow the file's own, and the first of them starts every text.
    """
    ranks = _ranks(data, path)
    special = {token: number for number, token in enumerate(special_tokens, len(ranks))}
    split = {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": False}
    frame = tokenizer_json.framing(Frame(before=special_tokens[:1]), special)
    outer = {
        "added_tokens": tokenizer_json.added_tokens(special),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, BYTE_LEVEL]},
        "post_processor": {"type": "Sequence", "processors": [BYTE_LEVEL, frame]},
        "decoder": BYTE_LEVEL,
    }
    return tokenizer_json.with_merges(outer, {"ignore_merges": True}, ranks, _merges(ranks))


def from_tokenizer_json(content: dict[str, Any], words: str) -> bytes | None:
    """The inverse of `as_tokenizer_json`. None for a tokenizer of another kind."""
    try:
        model, cut_by = content["model"], content["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"]
        ranks = model["vocab"]
        if cut_by != words or not model["ignore_merges"] or sorted(ranks.values()) != list(range(len(ranks))):
            return None
        as_bytes = {spelled: byte for byte, spelled in _SPELLING.items()}
        tokens = (token.translate(as_bytes).encode("latin-1") for token in sorted(ranks, key=ranks.get))
        return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


def _ranks(data: bytes, path: Location) -> dict[str, int]:
    """The rank of each token, in the spelling of byte-level BPE."""
    ranks: dict[str, int] = {}
    try:
        for line in filter(bytes.strip, io.BytesIO(data.removeprefix(b"\xef\xbb\xbf"))):
            encoded, rank = line.split()
            token = base64.b64decode(encoded, validate=True).decode("latin-1").translate(_SPELLING)
            if int(rank) != len(ranks) or token in ranks or len(token) > _LONGEST_TOKEN:
                raise ValueError
            ranks[token] = len(ranks)
    except (binascii.Error, ValueError):
        raise DamagedError(f"is corrupt at token {len(ranks)}", file=path) from None
    return ranks


def _merges(ranks: dict[str, int]) -> Iterator[tuple[str, str]]:
    """tiktoken merges any two tokens that make a third, lowest rank first. BPE wants each such pair listed."""
    for token in ranks:
        halves = ((token[:at], token[at:]) for at in range(1, len(token)))
        pairs = [(left, right) for left, right in halves if left in ranks and right in ranks]
        yield from sorted(pairs, key=lambda pair: (ranks[pair[0]], ranks[pair[1]]))
