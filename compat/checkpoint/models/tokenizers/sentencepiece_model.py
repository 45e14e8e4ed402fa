"""Read a sentencepiece model. It is a protocol buffer, of which few fields matter here."""

import enum
import struct
from collections.abc import Iterator
from typing import NamedTuple

_VARINT, _EIGHT_BYTES, _WITH_LENGTH, _FOUR_BYTES = 0, 1, 2, 5
_PIECES, _TRAINING, _NORMALIZER = 1, 2, 3
_LONGEST_PIECE = 1024


class Kind(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Algorithm(enum.IntEnum):
    UNIGRAM = 1
    BPE = 2
    WORD = 3
    CHARACTER = 4


class Piece(NamedTuple):
    text: str
    score: float
    kind: Kind


class SentencePieceModel(NamedTuple):
    pieces: list[Piece]  # in the order of their ids
    algorithm: Algorithm
    has_byte_fallback: bool
    marks_ends_of_words: bool  # and not their starts
    character_map: bytes  # its normalizer's table
    composes: bool  # the table is one of Unicode's NFKC, which joins a letter and its accents
    adds_first_space: bool
    squeezes_spaces: bool


def parse(data: bytes) -> SentencePieceModel | None:
    """None for a file of another kind, or one that is cut short. The settings follow the pieces, so that shows."""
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
        table = normalizer.get(2, b"")
        return SentencePieceModel(
            pieces,
            Algorithm(int(training.get(3, Algorithm.UNIGRAM))),
            has_byte_fallback=bool(training.get(35)),
            marks_ends_of_words=bool(training.get(24)),
            character_map=table if isinstance(table, bytes) else b"",
            composes="nfkc" in str(normalizer.get(1)),
            adds_first_space=bool(normalizer.get(3, True)),
            squeezes_spaces=bool(normalizer.get(4, True)),
        )
    except (IndexError, ValueError, struct.error):
        return None


def _piece(fields: dict[int, bytes | int]) -> Piece:
    text, score = fields.get(1), fields.get(2, bytes(4))
    if not isinstance(text, bytes) or not isinstance(score, bytes) or len(text) > _LONGEST_PIECE:
        raise ValueError("it is no piece")
    return Piece(text.decode(), struct.unpack("<f", score)[0], Kind(int(fields.get(3, Kind.NORMAL))))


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
    value = 0
    for count in range(10):
        byte = message[position + count]
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise ValueError("a number is too long")
