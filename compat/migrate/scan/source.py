"""A Python file as bytes, text and syntax tree, with edits that leave all other bytes alone."""

import ast
import codecs
import io
import re
import tokenize
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_LINE_END = re.compile(r"\r\n|\r|\n")  # `str.splitlines` also splits at form feeds, and Python does not


class Edit(NamedTuple):
    """One replacement in a file."""

    start: int  # in the text
    old: str
    new: str


class Source:
    """A parsed Python file. The constructor raises SyntaxError for one that this Python cannot read."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        try:
            encoding, _ = tokenize.detect_encoding(io.BytesIO(_header(data)).readline)
            self.text = data.decode(encoding)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about the user's escape sequences and the like
                self.tree = ast.parse(_LINE_END.sub("\n", self.text))
        except UnicodeDecodeError as error:
            line = len(error.object[: error.start + 1].splitlines())
            raise SyntaxError(f"it is not valid {error.encoding}", (None, line, None, None)) from error
        except (ValueError, LookupError, RecursionError, MemoryError) as error:
            raise SyntaxError(str(error) or "it is nested too deeply") from error
        self._mark = codecs.BOM_UTF8 if encoding == "utf-8-sig" else b""
        self._encoding = encoding.removesuffix("-sig")
        self._line_starts = [0, *(end.end() for end in _LINE_END.finditer(self.text)), len(self.text)]

    def offset(self, node: ast.stmt | ast.expr | ast.alias) -> int:
        """Where a node starts in the text. The tree counts columns in UTF-8 bytes, whatever the file's encoding."""
        start, stop = self._line_starts[node.lineno - 1 : node.lineno + 1]
        return start + len(self.text[start:stop].encode()[: node.col_offset].decode(errors="ignore"))

    def edited(self, edits: Iterable[Edit]) -> "Source | None":
        """The file after the edits, or None if one does not find its old text. No other byte is encoded again."""
        data = self.data
        for start, old, new in sorted(edits, reverse=True):
            position = len(self._mark) + len(self.text[:start].encode(self._encoding))
            if not data.startswith(old.encode(self._encoding), position):
                return None
            data = data[:position] + new.encode(self._encoding) + data[position + len(old.encode(self._encoding)) :]
        return Source(data)


def interpreter_line(path: Path) -> bytes:
    """The `#!` line of a file without a suffix. It is empty if there is none."""
    if path.suffix:
        return b""
    try:
        with path.open("rb") as file:
            first_line = file.readline(200)
    except OSError:
        return b""
    return first_line if first_line.startswith(b"#!") else b""


def _header(data: bytes) -> bytes:
    """The two lines that may declare an encoding, without the text in that encoding, which `tokenize` would reject."""
    mark = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b""
    return mark + re.sub(rb"[\x80-\xff]", b"?", b"\n".join(data.removeprefix(mark).splitlines()[:2]))
