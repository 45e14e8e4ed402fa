"""Print text that may come from a user's files."""

from collections.abc import Iterable
from typing import TextIO

from compat.checkpoint.errors import printable


def say(stream: TextIO, lines: Iterable[str]) -> None:
    """Print lines that may hold control codes, or letters that the terminal's encoding lacks."""
    encoding = stream.encoding or "utf-8"
    print("\n".join(map(printable, lines)).encode(encoding, "backslashreplace").decode(encoding), file=stream)
    stream.flush()


def counted(count: int, noun: str) -> str:
    """A number with its noun, as in "1 file" and "2 files"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
