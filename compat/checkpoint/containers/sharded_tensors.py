"""The pickled state of torch's ShardedTensor and DTensor, as a `Piece`."""

import math
from typing import Any

from compat.checkpoint.containers.objects import Foreign
from compat.checkpoint.errors import DamagedError
from compat.checkpoint.policy import limits
from compat.checkpoint.tensors.boxes import Shape, row_major_strides
from compat.checkpoint.tensors.dtypes import DTYPES
from compat.checkpoint.tensors.lazy import LazyTensor
from compat.checkpoint.tensors.pieces import Holder, Piece, Tile


def piece_of(kind: str, args: Any, state: Any) -> Piece | None:
    """`args` are those of `_rebuild_wrapper_subclass`. None for another class, or for state of an unknown form."""
    read = _READERS.get(kind.rpartition(".")[2]) if kind.startswith("torch.distributed.") else None
    if read is None:
        return None
    try:
        dtype, shape = DTYPES[args[1].name], _numbers(args[2])
        tiles, holder = read(shape, state)
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return None
    piece = Piece(dtype, shape, [tile for tile in tiles if tile[1].numel], holder)
    _require_sound(piece)
    return piece


def _require_sound(piece: Piece) -> None:
    holder = piece.holder
    is_in_cuts = all(place < count for place, count in zip(holder.shard, holder.cuts, strict=True))
    if not is_in_cuts or not max(holder.rank, holder.group_size - 1) < holder.world_size <= limits.RANKS:
        raise DamagedError(f"is corrupt: a sharded tensor says that it is rank {holder.rank}'s of {holder.world_size}")
    if math.prod(size or 1 for size in piece.shape) >= 2**60:
        raise DamagedError(f"is corrupt: a sharded tensor has the shape {list(piece.shape)}")
    for offsets, tile in piece.tiles:
        is_alike = tile.dtype == piece.dtype and len(offsets) == len(tile.shape) == len(piece.shape)
        if not is_alike or any(o + n > whole for o, n, whole in zip(offsets, tile.shape, piece.shape, strict=True)):
            raise DamagedError(f"is corrupt: its shard {tile} at {list(offsets)} is no part of a tensor {piece}")


def _numbers(values: Any) -> tuple[int, ...]:
    if len(values) > limits.DIMENSIONS or not all(type(value) is int and value >= 0 for value in values):
        raise ValueError("not a list of counts")
    return tuple(values)


def _tile(offsets: Any, sizes: Any, tensor: Any) -> Tile:
    if not isinstance(tensor, LazyTensor) or isinstance(tensor, Piece):
        raise TypeError("not a dense tensor")
    sizes = _numbers(sizes)
    if tensor.shape != sizes and (tensor.numel or math.prod(sizes)):  # an empty shard can have any shape
        raise DamagedError(f"is corrupt: a shard has the shape {list(tensor.shape)}, and should have {list(sizes)}")
    return _numbers(offsets), tensor


def _sharded_tensor(shape: Shape, state: Any) -> tuple[list[Tile], Holder]:
    shards, whole, group = state[0], state[1].attributes, state[2].attributes
    if _numbers(whole["size"]) != shape:
        raise ValueError("two shapes")
    tiles = []
    for shard in shards:
        place = shard.attributes["metadata"].attributes
        tiles.append(_tile(place["shard_offsets"], place["shard_sizes"], shard.attributes["tensor"]))
    rank, world_size = _numbers([group["global_rank"], group["global_world_size"]])
    position, count = _numbers([group["local_rank"], group["local_world_size"]])
    if count == 1:
        return tiles, Holder(rank, world_size, count, (), ())
    return tiles, Holder(rank, world_size, count, (position,), (count,))


def _dtensor(shape: Shape, state: Any) -> tuple[list[Tile], Holder]:
    """A DTensor records no offsets. They follow from its placements and from this rank's place in the mesh."""
    attributes = state[1] if isinstance(state, tuple) else state  # those in slots come second
    spec = attributes["_spec"].attributes
    mesh = spec["mesh"].attributes
    counts, place = _mesh_shape(mesh), _numbers(mesh["_coordinate_on_dim"])
    if not len(counts) == len(place) == len(spec["placements"]) or any(map(int.__ge__, place, counts)):
        raise ValueError("not a place in the mesh")
    offsets, sizes = [0] * len(shape), list(shape)
    cuts = [(axis, dim) for axis, dim in _cuts(spec, counts) if counts[axis] > 1]
    for axis, dim in cuts:
        chunk = -(-sizes[dim] // counts[axis])
        start = min(chunk * place[axis], sizes[dim])
        offsets[dim] += start
        sizes[dim] = min(chunk, sizes[dim] - start)
    rank, world_size = _rank_and_world_size(mesh, counts, place)
    shard, cut_into = tuple(place[axis] for axis, _ in cuts), tuple(counts[axis] for axis, _ in cuts)
    holder = Holder(rank, world_size, math.prod(counts), shard, cut_into)
    return [_tile(offsets, sizes, attributes["_local_tensor"])], holder


def _mesh_shape(mesh: dict[str, Any]) -> Shape:
    """Older releases keep the ranks as a tensor of this shape. Newer ones keep a layout, whose axes can be nested."""
    for key in ("mesh", "_mesh"):
        if key in mesh:
            return _numbers(mesh[key].shape)
    layout = mesh["_layout"].attributes
    axes = [axis.attributes["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
    return _numbers([axis if isinstance(axis, int) else math.prod(_numbers(axis)) for axis in axes])


def _rank_and_world_size(mesh: dict[str, Any], counts: Shape, place: Shape) -> tuple[int, int]:
    """A mesh that was sliced from a larger one shows that there are more ranks than its own."""
    rank = sum(map(int.__mul__, place, row_major_strides(counts)))
    if "_flatten_mesh_list" in mesh:
        rank = mesh["_flatten_mesh_list"][rank]
    known = mesh.get("_flatten_rank_map") or mesh.get("_flatten_mesh_list") or [math.prod(counts) - 1]
    rank, last = _numbers([mesh.get("_rank", rank), max(known)])
    return rank, last + 1


def _cuts(spec: dict[str, Any], counts: Shape) -> list[tuple[int, int]]:
    """Each axis of the mesh that cuts the tensor, with the dim that it cuts, in the order of the cuts."""
    plain, strided = [], []
    for axis, placement in enumerate(spec["placements"]):
        kind = placement.kind.rpartition(".")[2]
        if kind == "Shard":
            plain.append((axis, _dim_of(placement)))
        elif kind == "_StridedShard":
            strided.append((axis, _dim_of(placement)))
        elif kind != "Replicate":
            raise ValueError("values that are still to be reduced")
    if not strided and any(list(entry.args[1]) != sorted(entry.args[1]) for entry in spec.get("shard_order") or ()):
        raise ValueError("cuts in another order")
    for axis, dim in strided:  # fully_shard cuts what tensor parallelism, on a later axis, has cut before
        before = math.prod(counts[other] for other, cut in plain if other > axis and cut == dim)
        settings = spec["placements"][axis].attributes
        if len(strided) > 1 or settings.get("split_factor", settings.get("_split_factor")) != before:
            raise ValueError("a shard that is not one box")
    return plain + strided


def _dim_of(placement: Foreign) -> int:
    return _numbers([placement.attributes["dim"]])[0]


_READERS = {"ShardedTensor": _sharded_tensor, "DTensor": _dtensor}
