"""Read a sentencepiece model. It is a protocol buffer, of which few fields matter here."""

import enum
import struct
from collections.abc import Iterator
from typing import NamedTuple

_VARINT, _EIGHT_BYTES, _WITH_LENGTH, _FOUR_BYTES = 0, 1, 2, 5
_PIECES, _TRAINING, _NORMALIZER = 1, 2, 3
_ALGORITHM, _SPACE_AS_SUFFIX, _BYTE_FALLBACK = 3, 24, 35  # the fields of the training settings
_NAME, _TABLE, _FIRST_SPACE, _SQUEEZE = 1, 2, 3, 4  # of the normalizer
_TEXT, _SCORE, _KIND = 1, 2, 3  # of a piece
_LONGEST_PIECE = 1024


class TokenKind(enum.IntEnum):
    """What a piece is for, with the numbers of the file format."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Segmentation(enum.IntEnum):
    """The algorithm that cuts text into pieces, with the numbers of the file format."""

    UNIGRAM = 1
    BPE = 2
    WORD = 3
    CHARACTER = 4


class Token(NamedTuple):
    """One entry of the vocabulary, which sentencepiece calls a piece."""

    text: str
    score: float
    kind: TokenKind


class SentencePieceModel(NamedTuple):
    """Everything in the file that decides which ids a text gets."""

    pieces: list[Token]  # in the order of their ids
    algorithm: Segmentation
    has_byte_fallback: bool
    marks_ends_of_words: bool  # and not their starts
    character_map: bytes  # its normalizer's table
    composes: bool  # the table is one of Unicode's NFKC, which joins a letter and its accents
    adds_first_space: bool
    squeezes_spaces: bool


def parse(data: bytes) -> SentencePieceModel | None:
    """The model in a file. None for a file of another kind, or one that ends before its settings."""
    pieces = []
    settings: dict[int, dict[int, bytes | int]] = {}
    try:
        for number, value in _fields(data):
            if number == _PIECES and isinstance(value, bytes):
                pieces.append(_piece(dict(_fields(value))))
            elif number in (_TRAINING, _NORMALIZER) and isinstance(value, bytes):
                settings[number] = dict(_fields(value))
        if not pieces or not settings:
            return None
        training, normalizer = settings.get(_TRAINING, {}), settings.get(_NORMALIZER, {})
        table = normalizer.get(_TABLE, b"")
        return SentencePieceModel(
            pieces,
            Segmentation(int(training.get(_ALGORITHM, Segmentation.UNIGRAM))),
            has_byte_fallback=bool(training.get(_BYTE_FALLBACK)),
            marks_ends_of_words=bool(training.get(_SPACE_AS_SUFFIX)),
            character_map=table if isinstance(table, bytes) else b"",
            composes="nfkc" in str(normalizer.get(_NAME)),
            adds_first_space=bool(normalizer.get(_FIRST_SPACE, True)),
            squeezes_spaces=bool(normalizer.get(_SQUEEZE, True)),
        )
    except (IndexError, ValueError, struct.error):
        return None


def _piece(fields: dict[int, bytes | int]) -> Token:
    text, score = fields.get(_TEXT), fields.get(_SCORE, bytes(4))
    if not isinstance(text, bytes) or not isinstance(score, bytes) or len(text) > _LONGEST_PIECE:
        raise ValueError("it is no piece")
    return Token(text.decode(), struct.unpack("<f", score)[0], TokenKind(int(fields.get(_KIND, TokenKind.NORMAL))))


def _fields(message: bytes) -> Iterator[tuple[int, bytes | int]]:
    """The number and the value of each field."""
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        number, form = tag >> 3, tag & 7
        if form == _VARINT:
            value, position = _varint(message, position)
            yield number, value
            continue
        if form == _WITH_LENGTH:
            length, position = _varint(message, position)
        elif form in (_EIGHT_BYTES, _FOUR_BYTES):
            length = 8 if form == _EIGHT_BYTES else 4
        else:
            raise ValueError("it is no protocol buffer")
        if position + length > len(message):
            raise ValueError("it is cut short")
        yield number, message[position : position + length]
        position += length


def _varint(message: bytes, position: int) -> tuple[int, int]:
    """The number that starts at this position, and the position after it."""
    value = 0
    for count in range(10):
        byte = message[position + count]
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise ValueError("a number is too long")
