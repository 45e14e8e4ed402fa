"""The files that were sent to a store, as the read-back sees them.

The store has been checked to hold the bytes that were sent, and would take a request for each header. So the same bytes
are made again from the plan.
"""

import bisect
import contextlib
import functools
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, cast

import numpy as np

from compat.checkpoint.outputs.plan import PlannedFile
from compat.checkpoint.outputs.writer import Checksums
from compat.checkpoint.stores.stage import SequentialStage, Stage
from compat.checkpoint.stores.store import Kind, Location, Reader, Status, Store
from compat.checkpoint.tensors.lazy import LazyTensor


def staged_folder(stage: Stage, files: Sequence[PlannedFile], checksums: Checksums) -> Location:
    """Where the read-back finds these files, and those that other ranks have published."""
    if not isinstance(stage, SequentialStage):
        return stage.folder
    sent = {
        file.name: _SentFile(file, extent_checksums) for file, extent_checksums in zip(files, checksums, strict=True)
    }
    return Location(cast(Store, _SentStore(stage.folder, sent)), stage.folder.path)


class _SentStore:
    """The stage's store, with the sent files in one folder of it."""

    def __init__(self, folder: Location, sent: dict[str, "_SentFile"]) -> None:
        self._folder, self._sent = folder, {folder.path / name: file for name, file in sent.items()}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._folder.store, name)

    def status(self, path: PurePath) -> Status:
        if path == self._folder.path:
            return Status(Kind.FOLDER, 0, None)
        return self._sent[path].status() if path in self._sent else self._folder.store.status(path)

    def names(self, folder: PurePath) -> list[str]:
        return [path.name for path in self._sent if path.parent == folder]

    def open(self, path: PurePath) -> contextlib.AbstractContextManager[Reader]:
        return contextlib.nullcontext(self._sent[path]) if path in self._sent else self._folder.store.open(path)


class _SentFile:
    """A file that was sent, open for reading."""

    def __init__(self, planned: PlannedFile, checksums: Sequence[int]) -> None:
        self._planned, self._checksums = planned, checksums

    @functools.cached_property
    def _parts(self) -> list[tuple[int, int, bytes | LazyTensor]]:
        parts: list[tuple[int, int, bytes | LazyTensor]] = []
        parts += [(offset, offset + len(data), data) for offset, data in self._planned.frames(self._checksums)]
        parts += [(offset, offset + tensor.nbytes, tensor) for tensor, offset in self._planned.extents]
        return sorted((part for part in parts if part[0] < part[1]), key=lambda part: part[0])

    def status(self) -> Status:
        return Status(Kind.FILE, self._planned.size, None)

    def read_into(self, offset: int, out: memoryview) -> int:
        """A read of a header that runs on into a tensor gets zeros there, or the source would be read again."""
        count, parts = max(min(out.nbytes, self._planned.size - offset), 0), self._parts
        out[:count] = bytes(count)
        position = bisect.bisect_right(parts, offset, key=lambda part: part[1])
        while position < len(parts) and parts[position][0] < offset + count:
            begin, end, content = parts[position]
            start, stop = max(begin, offset), min(end, offset + count)
            if isinstance(content, bytes) or stop - start == count:
                out[start - offset : stop - offset] = _bytes_of(content, start - begin, stop - begin)
            position += 1
        return count


def _bytes_of(content: bytes | LazyTensor, start: int, stop: int) -> memoryview:
    if isinstance(content, bytes):
        return memoryview(content)[start:stop]
    size = content.dtype.itemsize
    first, skipped = divmod(start, size)
    return content.run(first, -(-stop // size) - first).view(np.uint8).data[skipped : skipped + stop - start]
