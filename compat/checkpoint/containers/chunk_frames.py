"""A shortcut through a dcp folder's chunks. Each is a zip, and those of one dtype and shape are nearly alike.

One of them is parsed. A later one is taken without parsing if all its bytes around the values are that one's, but for
the checksums, which must be right. Any other chunk, sound or damaged, is left to the reader of zips.
"""

import re
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from compat.checkpoint.tensors.compare import recorded_checksum
from compat.checkpoint.tensors.lazy import LazyTensor, Stored
from compat.checkpoint.tensors.storage import SourceFile

_LONGEST_FRAME = 8192
_SERIALIZATION_ID = re.compile(rb"[0-9]{40}")  # a record that torch derives from the checksums of the others


class ChunkFrame(NamedTuple):
    """The bytes of a chunk's zip around its values."""

    head: bytes
    tail: bytes  # without its checksums
    length: int  # of the whole zip

    def read(self, source: SourceFile, start: int, length: int, out: np.ndarray) -> bool:
        """Fill `out` with the values of the zip at `start`, and tell whether it has this frame and is sound."""
        if length != self.length:
            return False
        data = np.empty(length, np.uint8).data
        source.read_into(start, data)
        first, stop = len(self.head), len(self.head) + out.nbytes
        values = data[first:stop]
        if bytes(data[:first]) != self.head or _without_checksums(bytes(data[stop:]), crc32(values)) != self.tail:
            return False
        out.view(np.uint8).data[:] = values
        return True


def frame_around(tensor: LazyTensor, start: int, length: int) -> ChunkFrame | None:
    """The frame of the zip that holds `tensor`. None unless the tensor is all of its storage, and has a checksum."""
    crc = recorded_checksum(tensor)
    if type(tensor) is not Stored or crc is None or length - tensor.nbytes > _LONGEST_FRAME:
        return None
    storage = tensor.storage
    stop = storage.offset + storage.nbytes
    if stop > start + length:
        return None
    head, tail = storage.file.read(start, storage.offset - start), storage.file.read(stop, start + length - stop)
    if tail.count(crc.to_bytes(4, "little")) != 2:  # behind the values, and in the directory
        return None
    return ChunkFrame(head, _without_checksums(tail, crc), length)


def _without_checksums(tail: bytes, crc_of_values: int) -> bytes:
    """A wrong checksum is not found, and so stays in the result."""
    if match := _SERIALIZATION_ID.search(tail):
        tail = tail.replace(match[0], b"").replace(crc32(match[0]).to_bytes(4, "little"), b"")
    return tail.replace(crc_of_values.to_bytes(4, "little"), b"")
