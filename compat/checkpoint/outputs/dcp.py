"""A folder for torch.distributed.checkpoint: a data file from each rank that writes, and `.metadata`.

torch's writer holds every tensor in memory, and newer releases write a `.metadata` that older ones cannot read.
This writes the form that all releases from 2.10 read.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from compat.checkpoint.collector import collector_paused
from compat.checkpoint.containers.dcp_folder import DATA_SUFFIX, METADATA_NAME, nested
from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.outputs.archive import Archive
from compat.checkpoint.outputs.dcp_items import Items, dcp_tree, stored_items
from compat.checkpoint.outputs.dcp_metadata import Place, Places, planned_metadata
from compat.checkpoint.outputs.dcp_optimizer import completed_for_dcp
from compat.checkpoint.outputs.format import Expected, Format, Writing
from compat.checkpoint.outputs.plan import Frames, OutputPlan, PlannedFile
from compat.checkpoint.stores import Location
from compat.checkpoint.tensors.boxes import Shape, tiles
from compat.checkpoint.tensors.dtypes import DType
from compat.checkpoint.tensors.lazy import LazyTensor, Mosaic, Span

CHUNK_BYTES = 32 * 2**20  # dcp.load reads a whole chunk to get any part of it
_ALIGNMENT = 64
_OWN_FILE = re.compile(rf"__\d+_\d+\{DATA_SUFFIX}|(__\d+)?\{METADATA_NAME}")


def in_chunks(tensor: LazyTensor) -> Mosaic:
    """The tensor, cut into chunks of a moderate size."""
    boxes = tiles(tensor.shape, CHUNK_BYTES // tensor.dtype.itemsize)
    return Mosaic(tensor.dtype, tensor.shape, [(box[0], Span(tensor, box[1], start)) for start, box in boxes])


class DataFile:
    """The chunks and the objects that one rank writes."""

    def __init__(self, rank: int, generation: int = 0) -> None:
        self.places: Places = {}
        self._name = f"__{rank}_{generation}{DATA_SUFFIX}"
        self._archives: list[Archive] = []
        self._by_kind: dict[tuple[DType, Shape], Archive] = {}
        self._size = 0
        self._stored: dict[LazyTensor, Place] = {}  # tied names share their bytes

    def add_object(self, name: str, value: Any) -> None:
        self.places[name, None] = self._store(value)

    def add_chunks(self, name: str, chunks: Iterable[tuple[Shape, LazyTensor]]) -> None:
        for corner, chunk in chunks:
            if chunk not in self._stored:
                self._stored[chunk] = self._store(chunk)
            self.places[name, corner] = self._stored[chunk]

    def planned(self) -> PlannedFile:
        extents = [extent for archive in self._archives for extent in archive.extents]
        return PlannedFile(self._name, self._size, extents, self._frames)

    def _store(self, value: Any) -> Place:
        start = self._size + -self._size % _ALIGNMENT
        if not isinstance(value, LazyTensor):
            archive = Archive(value, start)
        elif (value.dtype, value.shape) in self._by_kind:
            archive = self._by_kind[value.dtype, value.shape].of_alike(value, start)
        else:
            archive = self._by_kind[value.dtype, value.shape] = Archive(value, start)
        self._archives.append(archive)
        self._size = archive.start + archive.size
        return Place(self._name, archive.start, archive.size)

    def _frames(self, checksums: Sequence[int]) -> Frames:
        remaining = iter(checksums)
        for archive in self._archives:
            yield from archive.frames(remaining)


def _bare_items(checkpoint: Checkpoint) -> Items:
    """The items of a plain state dict, which has no key above its names."""
    items = stored_items({"model": dict(checkpoint.state_dict())})
    return {name.removeprefix("model."): (path[1:], value) for name, (path, value) in items.items()}


@collector_paused()
def _plan(checkpoint: Checkpoint, writing: Writing, generation: int = 0) -> OutputPlan:
    items = _bare_items(checkpoint) if writing.bare else stored_items(dcp_tree(checkpoint))
    data = DataFile(0, generation)
    chunked: dict[LazyTensor, Mosaic] = {}
    for name, (path, value) in items.items():
        if isinstance(value, LazyTensor):
            if value not in chunked:
                chunked[value] = in_chunks(value)
            items[name] = path, chunked[value]
            data.add_chunks(name, chunked[value].tiles)
        else:
            data.add_object(name, value)
    files = [data.planned(), planned_metadata(items, data.places)]
    trees, renamed = {METADATA_NAME: nested(items.values())}, functools.partial(_plan, checkpoint, writing)
    return OutputPlan(files, trees, is_folder=True, content=checkpoint, in_generation=renamed)


def _as_stored(source: Checkpoint, output: Checkpoint) -> Checkpoint:
    """The source with the settings and the state that stock `dcp.load` demands."""
    if source.optimizer is None or output.optimizer is None or source.origin.container.is_chunked:
        return source
    names = source.optimizer.names or output.optimizer.names or []
    if len(names) != len(source.optimizer.entries) or not set(names) <= source.weights.keys():
        return source
    named = replace(source, optimizer=replace(source.optimizer, names=names))
    return replace(source, optimizer=completed_for_dcp(named))


def _files_in(folder: Location) -> set[str]:
    return set(filter(_OWN_FILE.fullmatch, folder.names()))


FORMAT = Format(
    name="dcp",
    options=("bare",),
    plan=_plan,
    has_a_file_for_each_rank=True,
    recognise=lambda destination, origin: origin.container.is_chunked,
    is_bare=lambda origin: not origin.weights_at and origin.optimizer is None,
    files_in=_files_in,
    expected=lambda source, output, given: Expected(_as_stored(source, output)),
)
