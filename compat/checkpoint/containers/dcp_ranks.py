"""A dcp folder that was saved with `use_collectives=False`. Each rank wrote an index of its own, and all that it had.

Nothing made sure that the ranks' copies are equal, so they are compared here.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from compat.checkpoint.containers.dcp_data import Chunk
from compat.checkpoint.containers.objects import Foreign, children
from compat.checkpoint.errors import CheckpointError, MismatchError, MissingError
from compat.checkpoint.options import option
from compat.checkpoint.stores import Location
from compat.checkpoint.tensors.compare import known_to_differ, recorded_checksum, same_value
from compat.checkpoint.tensors.lazy import LazyTensor
from compat.checkpoint.tensors.storage import Storage

RANK_INDEX = re.compile(r"__(\d{1,9})\.metadata")
_RANK_DATA = re.compile(r"__(\d{1,9})_\d+\.distcp")


def writers_of(names: Iterable[str]) -> set[int]:
    """The ranks that wrote the data files among these names."""
    return {int(match[1]) for name in names if (match := _RANK_DATA.fullmatch(name))}


def rank_indexes(folder: Location, names: list[str]) -> list[Location]:
    """The index of every rank that left a file in the folder, and of all ranks before it."""
    ranks = {int(match[1]) for name in names if (match := RANK_INDEX.fullmatch(name))}
    first_absent = next(rank for rank in range(len(ranks) + 1) if rank not in ranks)
    if first_absent <= max(ranks | writers_of(names), default=0):
        advice = "Each rank writes its own, last of all. Put every rank's files into one folder, or use another save."
        raise MissingError("does not exist", file=folder / f"__{first_absent}.metadata", advice=advice)
    return [folder / f"__{rank}.metadata" for rank in sorted(ranks)]


def are_copies(first: Any, other: Any) -> bool:
    """Whether two ranks saved the same chunk or object. Checksums decide where both have one."""
    pending, seen = [(first, other)], set()
    while pending:
        a, b = (value.opened() if isinstance(value, Chunk) else value for value in pending.pop())
        if isinstance(a, LazyTensor) and isinstance(b, LazyTensor):
            has_checksums = None not in (recorded_checksum(a), recorded_checksum(b))
            if known_to_differ(a, b) or not (has_checksums or same_value(a, b)):
                return False
        elif not isinstance(a, dict | list | tuple | Foreign) or type(a) is not type(b):
            if not same_value(a, b):
                return False
        elif (id(a), id(b)) not in seen:
            seen.add((id(a), id(b)))
            if len(children(a)) != len(children(b)):
                return False
            pending += zip(children(a), children(b), strict=True)
    return True


def not_copies(name: str, file: Location) -> CheckpointError:
    return MismatchError(
        f"has another {name} than an earlier rank has, and nothing says how the two belong together",
        file=file,
        advice=f"If the folder was written twice, remove the older save's files. If it is a buffer, pass "
        f"{option('model')}. If each rank has a part of its own, load the folder in torch on as many ranks, and save "
        f"it with compat.checkpoint.save.",
    )


class Disputed(LazyTensor):
    """A tensor that the ranks have differently. It cannot be read, so code that may use `first` has to ask for it."""

    __slots__ = ("_file", "_name", "first")

    def __init__(self, name: str, first: LazyTensor, file: Location) -> None:
        super().__init__(first.dtype, first.shape)
        self._name, self.first, self._file = name, first, file

    def refusal(self) -> CheckpointError:
        return not_copies(self._name, self._file)

    def storages(self) -> Iterator[Storage]:
        raise self.refusal()

    def fill(self, start: int, out: np.ndarray) -> None:
        raise self.refusal()
