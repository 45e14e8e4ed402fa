"""Where the elements that a rank holds lie in the whole tensor."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from compat._torch.dtensor import dtensor_layout, sharded_dim
from compat.checkpoint.errors import UnsupportedError
from compat.checkpoint.tensors import boxes
from compat.checkpoint.tensors.boxes import Box, Shape
from compat.checkpoint.tensors.dtypes import DType
from compat.checkpoint.tensors.lazy import LazyTensor

_STEP_BYTES = 16 * 2**20  # the most that is on its way from a file to a device

Held = Sequence[Sequence[range]]  # for each dimension, the indices that a rank holds, in its order


class LivePiece(NamedTuple):
    """A box of the whole tensor that this rank holds. It applies to a parameter, and to state with its layout."""

    box: Box
    corner: Shape  # of the box in the local tensor, or in `span`
    span: tuple[int, Shape] | None = None  # for a flat local tensor: where to start, and the shape to see there

    def of(self, local: torch.Tensor) -> torch.Tensor:
        """The view of a local tensor in which this piece lies."""
        if self.span is not None:
            start, shape = self.span
            local = local.view(-1)[start : start + math.prod(shape)].view(shape)
        return local[boxes.index(self.corner, self.box[1])]


def local_values(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's elements. Writing to them changes the tensor."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def whole(shape: Shape) -> list[LivePiece]:
    """The pieces of a tensor that this rank holds all of: one, or none if it is empty."""
    origin = (0,) * len(shape)
    return [LivePiece((origin, shape), origin)] if math.prod(shape) else []


def of_span(shape: Shape, start: int, stop: int, local_start: int) -> list[LivePiece]:
    """The pieces for the elements from `start` to `stop`, which a flat tensor holds from `local_start` on."""
    if start >= stop:
        return []
    pieces = []
    for box in boxes.boxes_of_run(shape, start, stop):
        pieces.append(LivePiece(box, (0,) * len(shape), (local_start, box[1])))
        local_start += math.prod(box[1])
    return pieces


def of_tensor(name: str, tensor: torch.Tensor) -> tuple[Shape, list[LivePiece]]:
    """The whole shape of a plain tensor or a DTensor, and this rank's pieces."""
    shape = tuple(local_values(tensor).shape)
    return in_mesh(name, shape, whole(shape), dtensor_layout(tensor))


def in_mesh(name: str, shape: Shape, pieces: list[LivePiece], layout: Any) -> tuple[Shape, list[LivePiece]]:
    """The whole shape of a DTensor, and the pieces of its local part as pieces of that whole.

    `layout` has its mesh, placements and shape. For a plain tensor it is None, and nothing changes.
    """
    if layout is None:
        return shape, pieces
    if layout.mesh.get_coordinate() is None:
        return tuple(layout.shape), []
    held = _held_indices(name, layout)
    expected_shape = tuple(map(_count, held))
    are_both_empty = math.prod(shape) == math.prod(expected_shape) == 0
    if shape != expected_shape and not are_both_empty:
        cause = f"this rank's part of {name} has shape {list(shape)}, which its placements do not give"
        raise UnsupportedError(cause, advice="Shard it as torch.chunk would.")
    return tuple(layout.shape), widened(pieces, held)


def widened(pieces: Iterable[LivePiece], held: Held) -> list[LivePiece]:
    """Pieces of a tensor that is itself only the `held` part of a larger one, as pieces of that.

    If a vector of 4 is the indices 2, 3, 6 and 7 of a larger one, its one piece becomes two, at 2 and at 6.
    """
    segments = []  # for each dimension, each range of indices behind the local position at which it starts
    for ranges in held:
        local_starts = itertools.accumulate(map(len, ranges), initial=0)
        segments.append(list(zip(local_starts, ranges, strict=False)))
    result = []
    for piece, block in itertools.product(pieces, itertools.product(*segments)):
        here = tuple(start for start, _ in block)
        if shared := boxes.overlap(piece.box, (here, tuple(len(indices) for _, indices in block))):
            within = boxes.relative(shared[0], here)
            offsets = tuple(indices[step] for (_, indices), step in zip(block, within, strict=True))
            corner = tuple(map(int.__add__, piece.corner, boxes.relative(shared[0], piece.box[0])))
            result.append(LivePiece((offsets, shared[1]), corner, piece.span))
    return result


def _held_indices(name: str, layout: Any) -> Held:
    """The indices of the whole tensor that a DTensor's placements give this rank."""
    cuts: list[list[tuple[int, int, int]]] = [[] for _ in layout.shape]
    for placement, count, index in zip(layout.placements, layout.mesh.shape, layout.mesh.get_coordinate(), strict=True):
        if (sharding := sharded_dim(placement)) is not None:
            cuts[sharding[0]].append((sharding[1], count, index))
        elif not placement.is_replicate():
            raise UnsupportedError(f"{name} has the placement {placement}", advice="Redistribute it first.")
    return [_cut([range(size)], cuts_of_dim) for size, cuts_of_dim in zip(layout.shape, cuts, strict=True)]


def _cut(indices: list[range], cuts: Sequence[tuple[int, int, int]]) -> list[range]:
    """What remains of one dimension after some cuts. Each has its blocks, its ranks, and this rank's index."""
    if not cuts:
        return indices
    (blocks, count, index), *later = cuts
    if blocks > 1 and blocks == math.prod(size for _, size, _ in later):
        return _chunk(_cut(indices, later), count, index)  # fully_shard, which cuts what tensor parallelism left
    kept: list[range] = []
    for block in range(blocks):
        kept += _chunk(_chunk(indices, blocks, block), count, index)
    return _cut(kept, later)


def _chunk(indices: list[range], count: int, index: int) -> list[range]:
    """One of `count` chunks of some indices, as `torch.chunk` would cut them."""
    size = -(-_count(indices) // count)
    start, parts = index * size, []
    for stretch in indices:
        parts.append(stretch[max(start, 0) : max(start + size, 0)])
        start -= len(stretch)
    return [part for part in parts if part]


def _count(indices: Sequence[range]) -> int:
    return sum(map(len, indices))


def cover(pieces: Sequence[LivePiece], tensor: torch.Tensor) -> bool:
    """Whether one piece is all that this rank holds of the tensor."""
    return len(pieces) == 1 and math.prod(pieces[0].box[1]) == local_values(tensor).numel()


def fill(tensor: torch.Tensor, pieces: Iterable[LivePiece], source: LazyTensor) -> None:
    """Read this rank's pieces of `source` into a live tensor."""
    local = local_values(tensor)
    for piece in pieces:
        fill_box(piece.of(local), piece.box[0], source)


def fill_box(target: torch.Tensor, corner: Sequence[int], source: LazyTensor) -> None:
    """Read into `target` the box of `source` that has its shape and starts at `corner`, a few MiB at a time."""
    if (memory := _memory_of(target, source.dtype)) is not None:
        for start, (offsets, sizes) in boxes.tiles(tuple(target.shape), _STEP_BYTES // source.dtype.itemsize):
            out = memory[start : start + math.prod(sizes)].reshape(sizes)
            source.fill_box(tuple(map(int.__add__, corner, offsets)), out)
        torch.autograd.graph.increment_version(target)
        return
    for _, (offsets, sizes) in boxes.tiles(tuple(target.shape), _STEP_BYTES // source.dtype.itemsize):
        values = source.read(tuple(map(int.__add__, corner, offsets)), sizes)
        target[boxes.index(offsets, sizes)].copy_(values)


def _memory_of(tensor: torch.Tensor, dtype: DType) -> np.ndarray | None:
    """A tensor's elements, if a file can be read straight into them. After `numpy()`, FSDP could not free them."""
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg())
    if not is_plain or tensor.dtype != dtype.torch or not tensor.is_contiguous() or not tensor.numel():
        return None
    memory = np.from_dlpack(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8))
    return memory.view(dtype.bits) if memory.flags.writeable else None  # older releases of NumPy allow no writing
