"""Write a planned file from its start to its end, for stores that cannot seek."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from compat.checkpoint.outputs.plan import PlannedFile
from compat.checkpoint.plumbing.progress import Advance
from compat.checkpoint.stores.stage import Pieces
from compat.checkpoint.tensors.storage import BLOCK_BYTES


def send_file(planned: PlannedFile, send: Callable[[str, int, Pieces], None], advance: Advance) -> list[int]:
    """`send` gets the file's name, size and pieces. Returns the checksums of the file's extents."""
    stream = _Stream(planned, advance)
    send(planned.name, planned.size, stream.pieces())
    return stream.checksums


class _Stream:
    """The frames and the tensors in turn. A frame is asked for only when the tensors before it have their checksums."""

    def __init__(self, planned: PlannedFile, advance: Advance) -> None:
        self._planned, self._advance = planned, advance
        self.checksums: list[Any] = [None] * len(planned.extents)
        self._pending = deque(
            sorted((offset, tensor.nbytes, index) for index, (tensor, offset) in enumerate(planned.extents))
        )
        self._position = 0
        self._buffer = np.empty(BLOCK_BYTES, np.uint8)

    def pieces(self) -> Iterator[bytes | memoryview]:
        for offset, frame in self._planned.frames(self.checksums):
            yield from self._up_to(offset)
            yield frame
            self._position += len(frame)
            while self._pending and self._pending[0][0] == self._position:
                yield from self._next_tensor()
        yield from self._up_to(self._planned.size)

    def _up_to(self, offset: int) -> Iterator[bytes | memoryview]:
        while self._pending and self._pending[0][0] <= offset:
            yield from self._next_tensor()
        yield self._padding(offset)

    def _padding(self, offset: int) -> bytes:
        count, self._position = offset - self._position, offset
        return bytes(count)

    def _next_tensor(self) -> Iterator[bytes | memoryview]:
        offset, nbytes, index = self._pending.popleft()
        yield self._padding(offset)
        tensor, checksum = self._planned.extents[index].tensor, 0
        size = tensor.dtype.itemsize
        step = BLOCK_BYTES // max(size, 2)
        for start in range(0, tensor.numel, step):
            data = self._buffer[: min(step, tensor.numel - start) * size]
            tensor.fill(start, data.view(tensor.dtype.bits))
            checksum = crc32(data.data, checksum)
            yield data.data
            self._advance(data.nbytes)
        self.checksums[index] = checksum
        self._position += nbytes
