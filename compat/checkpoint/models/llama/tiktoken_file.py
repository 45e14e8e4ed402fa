"""Write a tiktoken file as the tokenizer.json that transformers reads. It needs neither library."""

import base64
import binascii
import io
import json
from collections.abc import Iterable, Iterator
from typing import Any

from compat.checkpoint.errors import DamagedError
from compat.checkpoint.stores import Location

# How Llama 3 cuts text into words before it merges bytes. The file does not hold it.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
_LONGEST_TOKEN = 1024
# Byte-level BPE spells each byte as a visible character: itself where it is one, and otherwise one from U+0100 on.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_SPELLING = {byte: 0x100 + position for position, byte in enumerate(_INVISIBLE)}


def as_tokenizer_json(data: bytes, special_tokens: list[str], path: Location) -> bytes:
    """`special_tokens` follow the file's own, and the first of them starts every text."""
    ranks = _ranks(data, path)
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    words = {"type": "Split", "pattern": {"Regex": _WORDS}, "behavior": "Isolated", "invert": False}
    outer = {
        "version": "1.0",
        "added_tokens": [{"id": at, "content": own, **flags} for at, own in enumerate(special_tokens, len(ranks))],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, byte_level]},
        "post_processor": {
            "type": "Sequence",
            "processors": [byte_level, _starting_with(special_tokens[0], len(ranks))],
        },
        "decoder": byte_level,
    }
    # The two tables are written entry by entry: as Python objects they would take more memory than the conversion.
    out = io.BytesIO()
    out.write(json.dumps(outer).removesuffix("}").encode())
    out.write(b', "model": {"type": "BPE", "ignore_merges": true, "vocab": {')
    _write_list(out, (f"{_quoted(token)}: {rank}" for token, rank in ranks.items()))
    out.write(b'}, "merges": [')
    _write_list(out, map(_quoted, _merges(ranks)))
    out.write(b"]}}\n")
    return out.getvalue()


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


def _merges(ranks: dict[str, int]) -> Iterator[str]:
    """tiktoken merges any two tokens that make a third, lowest rank first. BPE wants each such pair listed."""
    for token in ranks:
        halves = ((token[:at], token[at:]) for at in range(1, len(token)))
        pairs = sorted((ranks[a], ranks[b], f"{a} {b}") for a, b in halves if a in ranks and b in ranks)
        yield from (text for _, _, text in pairs)


def _starting_with(token: str, rank: int) -> dict[str, Any]:
    def sequence(name: str, kind: int) -> list[dict[str, Any]]:
        return [{"SpecialToken": {"id": token, "type_id": kind}}, {"Sequence": {"id": name, "type_id": kind}}]

    return {
        "type": "TemplateProcessing",
        "single": sequence("A", 0),
        "pair": sequence("A", 0) + sequence("B", 1),
        "special_tokens": {token: {"id": token, "ids": [rank], "tokens": [token]}},
    }


_quoted = json.JSONEncoder(ensure_ascii=False).encode


def _write_list(out: io.BytesIO, entries: Iterable[str]) -> None:
    for position, entry in enumerate(entries):
        out.write((",\n" if position else "\n").encode() + entry.encode())
