"""What a format hands to the writer. Every offset is known before the first byte is read."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from compat.checkpoint.tensors.lazy import LazyTensor

Frames = Iterable[tuple[int, bytes]]  # what lies between the tensors, with its offsets


class Extent(NamedTuple):
    """All of a tensor, in row-major order, at an offset of the file."""

    tensor: LazyTensor
    offset: int


@dataclass
class PlannedFile:
    name: str
    size: int
    extents: list[Extent]
    frames: Callable[[Sequence[int]], Frames]  # from the extents' checksums

    @classmethod
    def of_bytes(cls, name: str, data: bytes) -> "PlannedFile":
        return cls(name, len(data), [], lambda checksums: [(0, data)])


@dataclass
class OutputPlan:
    files: list[PlannedFile]
    entry: str  # the file that a reader opens
    tree: Any  # what it must then find
    is_folder: bool

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)
