"""The zip that `torch.save` writes, laid out in advance. torch's writer and `zipfile` can only append."""

import copy
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from compat.checkpoint.containers.notes import RECORD as NOTES_RECORD
from compat.checkpoint.containers.torch_file import OWN_FOLDER, Writer
from compat.checkpoint.errors import UnsupportedError
from compat.checkpoint.outputs.pickler import pickled
from compat.checkpoint.outputs.plan import Extent, Frames
from compat.checkpoint.policy import limits
from compat.checkpoint.tensors.lazy import LazyTensor

_ALIGNMENT = 64  # so that torch.load(mmap=True) gets aligned tensors
_ZIP64_FROM = 0xFFFFFFFF
_IN_ZIP64 = 0xFFFFFFFF
_VERSION = 45
_HAS_DESCRIPTOR = 0x08


class _Record(NamedTuple):
    """One entry of the zip, with its place in the file."""

    name: bytes
    content: bytes | LazyTensor
    size: int
    header: int  # from the start of the zip
    writer: Writer


class Archive:
    """One saved object, at `start` of a file."""

    def __init__(self, tree: Any, start: int = 0, writer: Writer = Writer.NATIVE, notes: str = "") -> None:
        data, tensors = pickled(tree)
        if len(tensors) > limits.ZIP_RECORDS:
            cause = f"would not load again: it has {len(tensors):,} tensors, and a pt file holds fewer"
            raise UnsupportedError(cause, advice="Write dcp, or only the weights.")
        contents: dict[str, bytes | LazyTensor] = {"data.pkl": data, "byteorder": b"little"}
        contents |= {f"data/{key}": tensor for key, tensor in enumerate(tensors)}
        if notes:
            contents[NOTES_RECORD] = notes.encode()
        contents["version"] = b"3\n"
        self.start = start
        self.extents: list[Extent] = []
        self._records: list[_Record] = []
        offset = 0
        for name, content in contents.items():
            size = len(content) if isinstance(content, bytes) else content.nbytes
            self._records.append(_Record(f"{OWN_FOLDER}/{name}".encode(), content, size, offset, writer))
            offset += len(_local_header(self._records[-1]))
            if isinstance(content, LazyTensor):
                self.extents.append(Extent(content, start + offset))
            offset += size + len(_descriptor(self._records[-1], 0))
        self._directory_at = offset
        self.size = offset + len(self._directory([0] * len(self._records)))

    def of_alike(self, tensor: LazyTensor, start: int) -> "Archive":
        """If this is the archive of one tensor: that of another with its dtype and shape."""
        other = copy.copy(self)
        other.start, other.extents = start, [Extent(tensor, start + self.extents[0].offset - self.start)]
        return other

    def frames(self, checksums: Iterable[int]) -> Frames:
        """A record's checksum follows its bytes, as in torch's zips, so that a file can be written in one pass."""
        of_tensors, crcs = iter(checksums), []
        start, frame = self.start, b""
        for record in self._records:
            frame += _local_header(record)
            if isinstance(record.content, bytes):
                frame += record.content
                crcs.append(crc32(record.content))
            else:
                yield start, frame
                start, frame = start + len(frame) + record.size, b""
                crcs.append(next(of_tensors))
            frame += _descriptor(record, crcs[-1])
        yield start, frame + self._directory(crcs)

    def _directory(self, crcs: Sequence[int]) -> bytes:
        entries = b"".join(map(_directory_entry, self._records, crcs))
        count, size, offset = len(self._records), len(entries), self._directory_at
        return (
            entries
            + struct.pack("<4sQ2H2I4Q", b"PK\x06\x06", 44, _VERSION, _VERSION, 0, 0, count, count, size, offset)
            + struct.pack("<4sIQI", b"PK\x06\x07", 0, offset + size, 1)
            + struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, *[min(count, 0xFFFF)] * 2, _narrow(size), _narrow(offset), 0)
        )


def _narrow(value: int) -> int:
    return _IN_ZIP64 if value >= _ZIP64_FROM else value


def _zip64_field(*values: int) -> bytes:
    wide = [value for value in values if value >= _ZIP64_FROM]
    return struct.pack(f"<2H{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""


def _common_fields(record: _Record, crc: int, size: int, extra: bytes) -> bytes:
    lengths = len(record.name), len(extra)
    return struct.pack("<5H3I2H", _VERSION, _HAS_DESCRIPTOR, 0, 0, record.writer, crc, size, size, *lengths)


def _local_header(record: _Record) -> bytes:
    extra = _zip64_field(record.size, record.size)
    padding = -(record.header + 30 + len(record.name) + len(extra) + 4) % _ALIGNMENT
    extra += b"FB" + struct.pack("<H", padding) + bytes(padding)
    return b"PK\x03\x04" + _common_fields(record, 0, _narrow(record.size), extra) + record.name + extra


def _descriptor(record: _Record, crc: int) -> bytes:
    layout = "<4sI2Q" if record.size >= _ZIP64_FROM else "<4s3I"
    return struct.pack(layout, b"PK\x07\x08", crc, record.size, record.size)


def _directory_entry(record: _Record, crc: int) -> bytes:
    extra = _zip64_field(record.size, record.size, record.header)
    place = struct.pack("<3H2I", 0, 0, 0, 0, _narrow(record.header))
    fields = _common_fields(record, crc, _narrow(record.size), extra)
    return b"PK\x01\x02" + struct.pack("<H", _VERSION) + fields + place + record.name + extra
