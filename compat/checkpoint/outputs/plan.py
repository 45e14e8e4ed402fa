"""What a format hands to the writer. Every offset is known before the first byte is read."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.tensors.lazy import LazyTensor

Frames = Iterable[tuple[int, bytes]]  # what lies between the tensors, with its offsets


class Extent(NamedTuple):
    """All of a tensor, in row-major order, at an offset of the file."""

    tensor: LazyTensor
    offset: int


@dataclass
class PlannedFile:
    """One file of an output."""

    name: str
    size: int
    extents: list[Extent]
    # From the extents' checksums. Both come in the file's order, and a frame takes only those of extents before it.
    frames: Callable[[Sequence[int]], Frames]

    @classmethod
    def of_bytes(cls, name: str, data: bytes) -> "PlannedFile":
        return cls(name, len(data), [], lambda checksums: [(0, data)])


@dataclass
class OutputPlan:
    """All files of an output, and what they have to hold."""

    files: list[PlannedFile]  # in an order in which they can appear: no reader opens the output without the last
    trees: dict[str, Any]  # what a reader must find in each file that it opens; the other files are reached from these
    content: Checkpoint | None = None  # what the reader of sources must make of the files
    key: str | None = None  # where the weights are, if they are in a foreign envelope
    tensor_parallel: dict[str, Any] | None = None  # the plan by which the files are parts of the content
    side_files: dict[str, bytes] = field(default_factory=dict)  # of `files`: a model's config and its tokenizer
    # The same output with a number in the names of all files but its index, so that it can lie beside an older one.
    in_generation: "Callable[[int], OutputPlan] | None" = None

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)
