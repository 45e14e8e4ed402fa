"""The data of a large NumPy array, which lies inside a pickle and is left in the file until it is needed."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from compat.checkpoint.errors import DamagedError
from compat.checkpoint.tensors.boxes import Shape
from compat.checkpoint.tensors.dtypes import DTYPES
from compat.checkpoint.tensors.lazy import InMemory, LazyTensor
from compat.checkpoint.tensors.storage import BLOCK_BYTES, SourceFile

_TEXT_BLOCK_BYTES = 2**20


@dataclass(eq=False)
class ArrayBytes:
    """A range of the file, which stands for a `bytes` or a `bytearray` of its pickle."""

    file: SourceFile
    offset: int
    length: int  # in the file
    is_text: bool  # protocol 2 has no bytes, and spells them as Latin-1 characters in UTF-8
    is_mutable: bool = False

    @property
    def nbytes(self) -> int:
        return self._blocks[-1][0] if self.is_text else self.length

    def read(self, start: int, count: int) -> bytes:
        if start + count > self.nbytes:
            raise DamagedError("is corrupt: a NumPy array has fewer bytes than its shape needs", file=self.file.path)
        if not self.is_text:
            return self.file.read(self.offset + start, count)
        before, first = self._blocks[bisect.bisect_left(self._blocks, (start + 1,)) - 1]
        _, last = self._blocks[bisect.bisect_left(self._blocks, (start + count,))]
        return self._decoded(self.file.read(self.offset + first, last - first))[start - before :][:count]

    @cached_property
    def _blocks(self) -> list[tuple[int, int]]:
        """Places from which the text can be decoded, as offsets in the bytes and in the text."""
        blocks = [(0, 0)]
        while (position := blocks[-1][1]) < self.length:
            text = self.file.read(self.offset + position, min(_TEXT_BLOCK_BYTES, self.length - position))
            if text[-1] >= 0xC0 and len(text) > 1:  # the first half of a character
                text = text[:-1]
            blocks.append((blocks[-1][0] + len(self._decoded(text)), position + len(text)))
        return blocks

    def _decoded(self, text: bytes) -> bytes:
        try:
            return text.decode().encode("latin-1")
        except UnicodeError:
            raise DamagedError("is corrupt: a NumPy array's data is malformed", file=self.file.path) from None

    def _runs(self) -> Iterator[tuple[int, int]]:
        return ((start, min(BLOCK_BYTES, self.nbytes - start)) for start in range(0, self.nbytes, BLOCK_BYTES))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, bytes | bytearray):
            return self.nbytes == len(other) and self.read(0, self.nbytes) == other
        if not isinstance(other, ArrayBytes):
            return NotImplemented
        return self.nbytes == other.nbytes and all(self.read(*run) == other.read(*run) for run in self._runs())


class PickledArray(LazyTensor):
    """A NumPy array over such bytes."""

    __slots__ = ("_data", "_is_fortran", "_saved_dtype", "_whole")

    def __init__(self, data: ArrayBytes, dtype: np.dtype, shape: Shape, is_fortran: bool) -> None:
        super().__init__(DTYPES[dtype.name], shape)
        if self.nbytes > data.length:
            raise ValueError("the shape exceeds the data")
        self._data, self._saved_dtype, self._is_fortran = data, dtype, is_fortran
        self._whole: LazyTensor | None = None

    def fill(self, start: int, out: np.ndarray) -> None:
        if not self._is_fortran:
            return InMemory.of_array(self._values(start, out.size)).fill(0, out)
        if self._whole is None:  # a row has elements all over the data
            self._whole = InMemory.of_array(self._values(0, self.numel).reshape(self.shape, order="F"))
        self._whole.fill(start, out)

    def _values(self, start: int, count: int) -> np.ndarray:
        size = self.dtype.itemsize
        return np.frombuffer(self._data.read(start * size, count * size), self._saved_dtype)
