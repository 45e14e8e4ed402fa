"""The records of a zip. A dcp folder has one zip for each chunk, and `zipfile` takes longer than a chunk's bytes do."""

import itertools
import struct
import zlib
from typing import NamedTuple

from compat.checkpoint.errors import DamagedError
from compat.checkpoint.policy import limits
from compat.checkpoint.policy.limits import past_limit
from compat.checkpoint.stores.store import Reader

MAGIC = b"PK\x03\x04"
STORED, DEFLATED = 0, 8
HEADER = struct.Struct("<4s22xHH")  # the magic, and the lengths of the name and of the extra field behind it

_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_END, _END_MAGIC = struct.Struct("<4s6xHII2x"), b"PK\x05\x06"
_WIDE_END, _WIDE_END_MAGIC = struct.Struct("<4s28xQQQ4s16x"), b"PK\x06\x06"  # with the locator behind it
_IN_WIDE_FIELD = 0xFFFFFFFF
_LONGEST_COMMENT = 0xFFFF
_USUAL_END = 1024  # each end of a chunk's zip fits
_HAS_DESCRIPTOR, _DESCRIPTOR_BYTES = 8, 16
_ALIGNMENT = 64


class Record(NamedTuple):
    """One entry of a zip's directory."""

    header: int  # from the start of the zip
    size: int
    crc: int
    method: int
    packed_size: int
    flags: int


def _damaged(cause: str) -> DamagedError:
    return DamagedError(f"is truncated or corrupt: {cause}")


class Zip:
    """A zip in a range of an open file. `records` has the names without their first folder."""

    def __init__(self, reader: Reader, start: int, length: int) -> None:
        self._reader, self._start, self.length = reader, start, length
        self._kept_from, self._kept = 0, b""
        try:
            self.records = self._directory(*self._find_directory())
        except struct.error:
            raise _damaged("its zip directory is malformed") from None

    def content(self, name: str, has_checksum: bool) -> bytes:
        record = self.records[name]
        header = self._read(record.header, HEADER.size)
        data = self._read(behind_header(record.header, header), record.packed_size)
        if record.method == DEFLATED:
            try:
                data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, record.size + 1)
            except zlib.error:
                raise _damaged(f"{name} cannot be unpacked") from None
        if len(data) != record.size or (has_checksum and zlib.crc32(data) != record.crc):
            raise _damaged(f"{name} does not match its checksum")
        return data

    def data_offsets(self) -> dict[int, int]:
        """Where the data behind each header starts, found without a read: it ends where the next record begins.

        Nothing, unless all data is then aligned as torch aligns it. The checksums have to confirm the result.
        """
        offsets = {}
        for (header, _, _, _, size, flags), following in itertools.pairwise(self.records.values()):
            if following.header >= _IN_WIDE_FIELD:  # from here on, the descriptor behind the data is longer
                break
            offset = following.header - (_DESCRIPTOR_BYTES if flags & _HAS_DESCRIPTOR else 0) - size
            if offset % _ALIGNMENT or not HEADER.size < offset - header < 1024:
                return {}
            offsets[header] = offset
        return offsets

    def _read(self, offset: int, count: int) -> bytes:
        """A short read brings what follows too, and keeps it."""
        if offset < 0 or offset + count > self.length:
            raise _damaged("a record of its zip ends after the file")
        if offset < self._kept_from or offset + count > self._kept_from + len(self._kept):
            data = bytearray(min(max(count, _USUAL_END), self.length - offset))
            if self._reader.read_into(self._start + offset, memoryview(data)) < len(data):
                raise _damaged("a record of its zip ends after the file")
            self._kept_from, self._kept = offset, bytes(data)
        return self._kept[offset - self._kept_from : offset - self._kept_from + count]

    def _find_directory(self) -> tuple[int, int, int]:
        """Its offset, its size and the number of its entries."""
        for span in (_USUAL_END, _LONGEST_COMMENT + _END.size):
            first = max(self.length - span, 0)
            position = self._read(first, self.length - first).rfind(_END_MAGIC, 0, len(_END_MAGIC) - _END.size)
            if position >= 0:
                break
        else:
            raise _damaged("its zip directory is missing")
        end = first + position
        _, count, size, offset = _END.unpack(self._read(end, _END.size))
        if end >= _WIDE_END.size:
            magic, *wide, locator = _WIDE_END.unpack(self._read(end - _WIDE_END.size, _WIDE_END.size))
            if (magic, locator) == (_WIDE_END_MAGIC, b"PK\x06\x07"):
                end, (count, size, offset) = end - _WIDE_END.size, wide
        if offset + size != end or count * _ENTRY.size > size:
            raise _damaged("its zip directory is not where it should be")
        return offset, size, count

    def _directory(self, offset: int, size: int, count: int) -> dict[str, Record]:
        if count > limits.ZIP_RECORDS:
            raise past_limit(f"{limits.ZIP_RECORDS:,} records in a zip")
        if size > limits.PICKLE_BYTES:
            raise past_limit(f"{limits.PICKLE_BYTES >> 20} MiB for a zip directory")
        data, position, records = self._read(offset, size), 0, {}
        for _ in range(count):
            magic, flags, method, crc, packed, whole, *lengths, header = _ENTRY.unpack_from(data, position)
            if magic != b"PK\x01\x02":
                raise _damaged("its zip directory is malformed")
            name_start = position + _ENTRY.size
            name_stop, position = name_start + lengths[0], name_start + sum(lengths)
            if _IN_WIDE_FIELD in (whole, packed, header):
                whole, packed, header = _widened(data[name_stop : name_stop + lengths[1]], [whole, packed, header])
            name = data[name_start:name_stop].partition(b"/")[2].decode(errors="replace")
            records[name] = Record(header, whole, crc, method, packed, flags)
        if position != size:
            raise _damaged("its zip directory is malformed")
        return records


def _widened(extra: bytes, values: list[int]) -> list[int]:
    """An entry's extra field has those of its values that are too large for it."""
    position = 0
    while position < len(extra):
        kind, length = struct.unpack_from("<HH", extra, position)
        if kind == 1:
            wide = iter(struct.unpack_from(f"<{values.count(_IN_WIDE_FIELD)}Q", extra, position + 4))
            return [next(wide) if value == _IN_WIDE_FIELD else value for value in values]
        position += 4 + length
    return values


def behind_header(offset: int, header: bytes) -> int:
    """Where a record's data starts, from its header at `offset`."""
    magic, name_length, extra_length = HEADER.unpack(header)
    if magic != MAGIC:
        raise DamagedError("is corrupt: a record of its zip has no header")
    return offset + HEADER.size + name_length + extra_length
