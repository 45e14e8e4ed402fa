"""Write a sentencepiece model as a tokenizer.json.

transformers can do that itself from the model's file, but its releases differ: 5 ranks the merges by id and not by
score, and so cuts runs of spaces wrongly.
"""

import base64
import json
from collections.abc import Iterator, Mapping

from compat.checkpoint.models.tokenizers import tokenizer_json
from compat.checkpoint.models.tokenizers.sentencepiece_model import Segmentation, SentencePieceModel, TokenKind
from compat.checkpoint.models.tokenizers.tokenizer_json import Frame, Json

SPACE = "\u2581"


def can_express(model: SentencePieceModel) -> bool:
    """Whether a tokenizer.json can give this model's ids."""
    is_usual = model.algorithm in (Segmentation.UNIGRAM, Segmentation.BPE) and not model.marks_ends_of_words
    return is_usual and all(piece.kind is not TokenKind.UNUSED for piece in model.pieces)


def own_ids(model: SentencePieceModel) -> tuple[dict[str, int], dict[str, int]]:
    """The model's own numbers: of all pieces, and of the special ones."""
    ids = {piece.text: number for number, piece in enumerate(model.pieces)}
    special = (piece.text for piece in model.pieces if piece.kind in (TokenKind.UNKNOWN, TokenKind.CONTROL))
    return ids, {text: ids[text] for text in special}


def as_tokenizer_json(
    model: SentencePieceModel, ids: Mapping[str, int], special: Mapping[str, int], unknown: str, frame: Frame
) -> bytes:
    """The content of tokenizer.json.

    `ids` count from 0 without a gap. They have every piece that text can become, and may have other symbols.
    """
    outer = {
        "added_tokens": tokenizer_json.added_tokens(special),
        "normalizer": {"type": "Sequence", "normalizers": list(_normalizers(model))},
        "pre_tokenizer": _pre_tokenizer(model),
        "post_processor": tokenizer_json.framing(frame, ids),
        "decoder": {"type": "Sequence", "decoders": list(_decoders(model))},
    }
    if model.algorithm is Segmentation.BPE:
        # A user's own piece is cut out first, and only a look-up of the whole word then finds it.
        settings = {"unk_token": unknown, "fuse_unk": True, "ignore_merges": outer["pre_tokenizer"] is not None}
        settings["byte_fallback"] = model.has_byte_fallback
        return tokenizer_json.with_merges(outer, settings, ids, _merges(model))
    scores = {
        piece.text: piece.score for piece in model.pieces if piece.kind in (TokenKind.NORMAL, TokenKind.USER_DEFINED)
    }
    lowest = min(scores.values(), default=0.0)
    # Text must not become a special token or a byte, so each scores below the sum of its characters.
    for text in (*special, *(piece.text for piece in model.pieces if piece.kind is TokenKind.BYTE)):
        scores[text] = lowest * len(text) - 1
    # The dictionary's other symbols are characters that sentencepiece does not know.
    symbols = [[text, scores.get(text, lowest)] for text in sorted(ids, key=ids.__getitem__)]
    unigram = {"type": "Unigram", "unk_id": ids[unknown], "byte_fallback": model.has_byte_fallback, "vocab": symbols}
    return json.dumps({"version": "1.0", **outer, "model": unigram}, ensure_ascii=False).encode() + b"\n"


def _replacing(pattern: Json, content: str) -> Json:
    return {"type": "Replace", "pattern": pattern, "content": content}


def _normalizers(model: SentencePieceModel) -> Iterator[Json]:
    if model.character_map:
        table = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(model.character_map).decode()}
        # The tokenizers library does not apply the table to a sequence of several characters as sentencepiece does.
        yield from [{"type": "NFC"}, table, {"type": "NFC"}] if model.composes else [table]
    if model.squeezes_spaces:
        yield _replacing({"Regex": " {2,}"}, " ")
        yield _replacing({"Regex": rf"\A |[ {SPACE}]+\z"}, "")  # the library's Strip would take tabs and line ends too
    if model.adds_first_space:
        yield {"type": "Prepend", "prepend": SPACE}
    yield _replacing({"String": " "}, SPACE)


def _pre_tokenizer(model: SentencePieceModel) -> Json | None:
    """Cut out the pieces that the user defined, longest first. sentencepiece never cuts or merges those."""
    defined = [piece.text for piece in model.pieces if piece.kind is TokenKind.USER_DEFINED]
    if not defined:
        return None
    spelled = map(_escaped, sorted(defined, key=len, reverse=True))
    return {"type": "Split", "pattern": {"Regex": "|".join(spelled)}, "behavior": "Isolated", "invert": False}


def _escaped(text: str) -> str:
    """Text as a regular expression of the tokenizers library, with each character by its number."""
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)


def _decoders(model: SentencePieceModel) -> Iterator[Json]:
    yield _replacing({"String": SPACE}, " ")
    if model.has_byte_fallback:
        yield {"type": "ByteFallback"}
    yield {"type": "Fuse"}
    if model.adds_first_space:
        yield {"type": "Strip", "content": " ", "start": 1, "stop": 0}


def _merges(model: SentencePieceModel) -> Iterator[tuple[str, str]]:
    """Each way to cut a piece in two, by the falling score of the whole. Among equals the longer left part wins."""
    scores = {piece.text: piece.score for piece in model.pieces if piece.kind is TokenKind.NORMAL}
    merges = []
    for text in scores:
        for at in range(1, len(text)):
            if text[:at] in scores and text[at:] in scores:
                merges.append((text[:at], text[at:]))
    yield from sorted(merges, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))
