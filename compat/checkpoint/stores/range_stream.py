"""A range of a store's file as a stream, for code that wants one."""

import io
from typing import Any

from compat.checkpoint.stores.store import Reader


class RangeStream(io.RawIOBase):
    """A seekable stream of the `length` bytes that a reader has from `start` on."""

    def __init__(self, reader: Reader, start: int, length: int) -> None:
        self._reader, self._start, self.length, self._position = reader, start, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = min(max(offset + (0, self._position, self.length)[whence], 0), self.length)
        return self._position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer)[: self.length - self._position]
        count = self._reader.read_into(self._start + self._position, out)
        self._position += count
        return count
