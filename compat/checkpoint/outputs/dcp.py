"""A folder for torch.distributed.checkpoint: a data file from each rank that writes, and `.metadata`.

torch's writer holds every tensor in memory, and newer releases write a `.metadata` that older ones cannot read.
This writes the form that all releases from 2.10 read.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from compat.checkpoint.containers.any_file import Container
from compat.checkpoint.containers.dcp_folder import DATA_SUFFIX, METADATA_NAME, nested
from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.layouts.algorithms import DECOUPLED, algorithm_of
from compat.checkpoint.layouts.optimizer import parameter_ids
from compat.checkpoint.options import Writing
from compat.checkpoint.outputs.archive import Archive
from compat.checkpoint.outputs.dcp_items import Items, dcp_tree, stored_items
from compat.checkpoint.outputs.dcp_metadata import Placement, Places, planned_metadata
from compat.checkpoint.outputs.dcp_optimizer import review_weight_decay
from compat.checkpoint.outputs.format import Format
from compat.checkpoint.outputs.plan import Frames, OutputPlan, PlannedFile
from compat.checkpoint.plumbing.garbage_collection import collector_paused
from compat.checkpoint.sources.saved.saved_optimizer import is_optimizer
from compat.checkpoint.stores import Location
from compat.checkpoint.stores.stage import HOME_INSIDE
from compat.checkpoint.tensors.boxes import Shape, tiles
from compat.checkpoint.tensors.dtypes import DType
from compat.checkpoint.tensors.lazy import LazyTensor, Mosaic, Span
from compat.checkpoint.transforms import steps

CHUNK_BYTES = 32 * 2**20  # dcp.load reads a whole chunk to get any part of it
_ALIGNMENT = 64
_OF_A_RUN = re.compile(rf"__\d+_\d{{12}}\{DATA_SUFFIX}")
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
        self._stored: dict[LazyTensor, Placement] = {}  # tied names share their bytes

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

    def _store(self, value: Any) -> Placement:
        start = self._size + -self._size % _ALIGNMENT
        if not isinstance(value, LazyTensor):
            archive = Archive(value, start)
        elif (value.dtype, value.shape) in self._by_kind:
            archive = self._by_kind[value.dtype, value.shape].of_alike(value, start)
        else:
            archive = self._by_kind[value.dtype, value.shape] = Archive(value, start)
        self._archives.append(archive)
        self._size = archive.start + archive.size
        return Placement(self._name, archive.start, archive.size)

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
    items = _bare_items(checkpoint) if writing.bare else stored_items(dcp_tree(steps.for_dcp(checkpoint)))
    review_weight_decay(checkpoint)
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
    return OutputPlan(files, trees, content=checkpoint, in_generation=renamed)


def _files_in(folder: Location, names: Sequence[str]) -> list[str]:
    """Data files that no index lists count too: a killed run left them."""
    return sorted(filter(_OWN_FILE.fullmatch, names), key=lambda name: (name.endswith(DATA_SUFFIX), name))


def are_only_remains(names: Sequence[str]) -> bool:
    """Whether a folder has nothing but data files of a run of ours that was killed before it wrote the index."""
    return all(_OF_A_RUN.fullmatch(name) or name == HOME_INSIDE for name in names)


def _options_shown(containers: Sequence[Container], writing: Writing) -> Writing:
    return replace(writing, bare=not isinstance(containers[0].tree.get("model"), dict))


def _as_stored(source: Checkpoint, writing: Writing, stored: Container) -> tuple[Checkpoint, Writing]:
    """What only the model told the conversion is taken from the output: the names of the state, and its decay."""
    optimizer = stored.tree.get("optimizer")
    if source.optimizer is None or not isinstance(optimizer, dict) or not is_optimizer(optimizer):
        return source, writing
    state, names = source.optimizer, parameter_ids(optimizer)
    if state.names is None and len(names) == len(state.entries) and set(names) <= source.weights.keys():
        state = replace(state, names=names)
    if not (source.model and source.model.group_settings) and len(state.groups) == len(optimizer["param_groups"]):
        groups = []
        for group, written in zip(state.groups, optimizer["param_groups"], strict=True):
            decay = {DECOUPLED: written[DECOUPLED]} if DECOUPLED in written else {}
            later = {**algorithm_of(group.settings).later_keys, **decay}
            groups.append(group._replace(settings=group.settings | later | group.settings))  # in the plan's order
        state = replace(state, groups=groups)
    return replace(source, optimizer=state), writing


FORMAT = Format(
    name="dcp",
    options=("bare",),
    plan=_plan,
    has_a_file_for_each_rank=True,
    files_in=_files_in,
    options_shown=_options_shown,
    as_stored=_as_stored,
)
