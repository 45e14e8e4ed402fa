"""Write a dcp folder with torch's writer, each rank its own pieces.

`dcp.save` needs one group that spans the ranks, and knows no flat shards, so its steps are taken here.
"""

import functools
import io
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter, SavePlan, WriteItem
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from compat.checkpoint.containers.dcp_folder import DATA_SUFFIX
from compat.checkpoint.errors import DestinationError
from compat.checkpoint.live.save.merging import Chunk
from compat.checkpoint.live.view import values
from compat.checkpoint.outputs.dcp import CHUNK_BYTES, KeyPath, stored_items
from compat.checkpoint.outputs.staging import Stage, reporting
from compat.checkpoint.ranks.team import Team
from compat.checkpoint.tensors.boxes import Box, tiles
from compat.checkpoint.tensors.lazy import LazyTensor, Mosaic, Zeros

Items = dict[str, tuple[KeyPath, Any]]


def tensor_metadata(tensor: LazyTensor, boxes: list[Box]) -> TensorStorageMetadata:
    chunks = [ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)) for offsets, sizes in boxes]
    return TensorStorageMetadata(TensorProperties(dtype=tensor.dtype.torch), torch.Size(tensor.shape), chunks)


def pickled_bytes(value: Any) -> io.BytesIO:
    stream = io.BytesIO()
    torch.save(values.loaded(value), stream)
    stream.seek(0)
    return stream


def write_dcp(tree: dict[str, Any], stage: Stage, team: Team) -> None:
    planner = team.run(lambda: _Planner(stored_items(tree), team))
    writer = FileSystemWriter(stage.folder)

    def make_room() -> None:
        with reporting(stage.destination):
            stage.require_room(planner.nbytes)

    def write() -> Any:
        with reporting(stage.destination):
            writer.set_up_storage_writer(team.is_first)
            plan = writer.prepare_global_plan([SavePlan([]) for _ in range(team.size)])[team.index]
            try:
                return writer.write_data(replace(plan, items=list(planner.own.values())), planner).wait()
            except RuntimeError as error:
                # `torch.save` hides a full disk behind an error of its own.
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None

    def commit() -> None:
        with reporting(stage.destination):
            writer.finish(planner.folder_metadata, results)
            written = sum(result.size_in_bytes for own in results for result in own)
            if sum(path.stat().st_size for path in stage.folder.glob(f"*{DATA_SUFFIX}")) != written:
                advice = "Check the disk, and that all ranks share it."
                raise DestinationError("does not hold all that the ranks wrote", advice=advice)
            stage.commit()

    team.on_first(make_room)
    results = team.gather(write)
    team.on_first(commit)


class _Planner(DefaultSavePlanner):
    def __init__(self, items: Items, team: Team) -> None:
        super().__init__()
        self.own: dict[MetadataIndex, WriteItem] = {}
        self.nbytes = 0
        self._values: dict[MetadataIndex, Any] = {}
        self._turns = itertools.cycle(range(team.size))
        # The writer keeps all that it is given, so blocks of zeros are one tensor.
        self._zeros = functools.cache(lambda dtype, sizes: torch.zeros(sizes, dtype=dtype, device="cpu"))
        self.folder_metadata = Metadata({}, planner_data={name: path for name, (path, _) in items.items()})
        for name, (_, value) in items.items():
            if isinstance(value, LazyTensor):
                self._add_tensor(name, value, team.index)
                continue
            self.folder_metadata.state_dict_metadata[name] = BytesStorageMetadata()
            if team.is_first:
                self._add(WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO), value)

    def _add(self, item: WriteItem, value: Any) -> None:
        self.own[item.index], self._values[item.index] = item, value

    def _add_tensor(self, name: str, tensor: LazyTensor, rank: int) -> None:
        chunks = list(self._chunks(tensor))
        entry = tensor_metadata(tensor, [box for box, _, _ in chunks])
        self.folder_metadata.state_dict_metadata[name] = entry
        self.nbytes += tensor.nbytes
        for position, (chunk, (_, writer, value)) in enumerate(zip(entry.chunks, chunks, strict=True)):
            if writer == rank:
                data = TensorWriteData(chunk, entry.properties, entry.size)
                index = MetadataIndex(name, chunk.offsets, position)
                self._add(WriteItem(index, WriteItemType.SHARD, tensor_data=data), value)

    def _chunks(self, tensor: LazyTensor) -> Iterator[tuple[Box, int, LazyTensor]]:
        """Each with the rank that writes it."""
        if isinstance(tensor, Mosaic):
            chunks = ((offsets, chunk) for offsets, chunk in tensor.tiles if isinstance(chunk, Chunk))
            yield from (((offsets, chunk.shape), chunk.writer, chunk) for offsets, chunk in chunks)
        elif isinstance(tensor, Zeros):
            for _, box in tiles(tensor.shape, CHUNK_BYTES // tensor.dtype.itemsize):
                yield box, next(self._turns), Zeros(tensor.dtype, box[1])
        else:
            yield ((0,) * len(tensor.shape), tensor.shape), 0, tensor

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        value = self._values[write_item.index]
        if write_item.type == WriteItemType.BYTE_IO:
            return pickled_bytes(value)
        if isinstance(value, Chunk) and isinstance(value.values, torch.Tensor):
            return value.values.resolve_conj().contiguous()
        return self._zeros(value.dtype.torch, value.shape) if isinstance(value, Zeros) else value.read()
