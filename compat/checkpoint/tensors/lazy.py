"""Lazy tensors. Joining, cutting and reshaping them rearranges extents and reads nothing."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from compat.checkpoint.plumbing.threads import ShortReads
from compat.checkpoint.tensors import boxes
from compat.checkpoint.tensors.boxes import Shape
from compat.checkpoint.tensors.dtypes import DTYPES, FLOAT32, DType, dtype_of
from compat.checkpoint.tensors.storage import BLOCK_BYTES, Storage

if TYPE_CHECKING:
    import torch

_SHORT_RUN_BYTES = 512
_READ_COST_BYTES = 256 * 2**10  # one more read takes as long as this many more bytes in another
_FEW_TILES = 4
_MANY_PARTS = 16
_SHORT_READS = ShortReads()


class LazyTensor:
    """A reader of slices. A subclass implements `fill`, `fill_box` or both: each defaults to the other.

    Values travel as arrays of `dtype.bits`, so that no bit changes on the way.
    """

    __slots__ = ("dtype", "shape")

    def __init__(self, dtype: DType, shape: Iterable[int]) -> None:
        self.dtype, self.shape = dtype, tuple(shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def storages(self) -> Iterator[Storage]:
        """Where the values come from."""
        return iter(())

    def fill(self, start: int, out: np.ndarray) -> None:
        """Read the row-major run of elements that begins at `start` into a contiguous 1-D array."""
        if out.size and out.size == self.numel:
            return self.fill_box((0,) * len(self.shape), out.reshape(self.shape))
        done = 0
        for offsets, sizes in boxes.boxes_of_run(self.shape, start, start + out.size) if out.size else ():
            self.fill_box(offsets, out[done : done + math.prod(sizes)].reshape(sizes))
            done += math.prod(sizes)

    def fill_box(self, offsets: Shape, out: np.ndarray) -> None:
        """Read the box that has its corner at `offsets`, and the shape of `out`."""
        if not out.size:
            return
        if out.shape[1:] == self.shape[1:] and out.flags.c_contiguous:  # whole rows
            return self.fill(offsets[0] * (out.size // len(out)) if offsets else 0, out.reshape(-1))
        strides = boxes.row_major_strides(self.shape)
        cut = max((dim for dim, size in enumerate(out.shape) if size != self.shape[dim]), default=0)
        runs = math.prod(out.shape[:cut])
        row_bytes = strides[0] * out.itemsize if runs > 1 else 0
        if 0 < row_bytes <= BLOCK_BYTES and len(out) * row_bytes - out.nbytes <= runs * _READ_COST_BYTES:
            return self._fill_box_from_rows(offsets, out)
        corner = sum(map(int.__mul__, offsets, strides))
        for outer in np.ndindex(*out.shape[:cut]):
            start, target = corner + sum(map(int.__mul__, outer, strides)), out[(*outer, ...)]
            if target.flags.c_contiguous:
                self.fill(start, target.reshape(-1))
            else:
                target[...] = self.run(start, target.size).reshape(target.shape)

    def _fill_box_from_rows(self, offsets: Shape, out: np.ndarray) -> None:
        """Many short reads cost more than the bytes between them."""
        row = math.prod(self.shape[1:])
        step = BLOCK_BYTES // (row * out.itemsize)
        for first in range(0, len(out), step):
            target = out[first : first + step]
            rows = self.run((offsets[0] + first) * row, len(target) * row).reshape(-1, *self.shape[1:])
            target[...] = rows[boxes.index((0, *offsets[1:]), target.shape)]

    def run(self, start: int, count: int) -> np.ndarray:
        out = np.empty(count, self.dtype.bits)
        self.fill(start, out)
        return out

    def read(self, offsets: Sequence[int] | None = None, sizes: Sequence[int] | None = None) -> "torch.Tensor":
        """The whole tensor or a box of it, on the CPU."""
        out = np.empty(self.shape if sizes is None else tuple(sizes), self.dtype.bits)
        self.fill_box((0,) * len(self.shape) if offsets is None else tuple(offsets), out)
        return to_torch(out, self.dtype)

    def item(self) -> Any:
        """The first element, as a number."""
        bits, native = self.run(0, 1), self.dtype.numpy
        return (to_torch(bits, self.dtype) if native is None else bits.view(native)).item()

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def to_torch(bits: np.ndarray, dtype: DType) -> "torch.Tensor":
    import torch

    if not bits.size:
        return torch.empty(bits.shape, dtype=dtype.torch, device="cpu")
    return torch.from_numpy(bits.reshape(-1).view(np.uint8)).view(dtype.torch).view(bits.shape)


def to_bits(tensor: "torch.Tensor") -> np.ndarray:
    import torch

    bits = dtype_of(tensor.dtype).bits
    if not tensor.numel():
        return np.empty(0, bits)
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().view(bits)


class Stored(LazyTensor):
    """A strided view of a storage in a file. `start` and `strides` count elements."""

    __slots__ = ("start", "storage", "strides")

    def __init__(
        self, storage: Storage, dtype: DType, shape: Iterable[int], start: int = 0, strides: Shape | None = None
    ) -> None:
        super().__init__(dtype, shape)
        self.storage, self.start = storage, start
        self.strides = None if not strides or boxes.is_row_major(self.shape, strides) else strides

    def item(self) -> Any:
        """No two values of up to four bytes have the same CRC-32, so a file's equal step counts are read once."""
        storage = self.storage
        if storage.crc is None or not self.nbytes == storage.nbytes <= 4:
            return super().item()
        key = storage.crc, self.nbytes, self.dtype.name
        if key not in storage.file.numbers:
            storage.file.numbers[key] = super().item()
        return storage.file.numbers[key]

    def over(self, storage: Storage) -> "Stored":
        """The same view of another storage of the same size."""
        return Stored(storage, self.dtype, self.shape, self.start, self.strides)

    def storages(self) -> Iterator[Storage]:
        yield self.storage

    def fill(self, start: int, out: np.ndarray) -> None:
        if self.strides is not None:
            return super().fill(start, out)
        self.storage.read_into((self.start + start) * out.itemsize, out.view(np.uint8).data)

    def fill_box(self, offsets: Shape, out: np.ndarray) -> None:
        if self.strides is None or not out.size:
            return super().fill_box(offsets, out)
        self._gather(self.start + sum(map(int.__mul__, offsets, self.strides)), self.strides, out)

    def _gather(self, start: int, strides: Shape, out: np.ndarray) -> None:
        """Read one window for the dims whose elements lie close together, once for each index of the others."""
        span, steps, starts = 1, [0] * out.ndim, np.array([start])
        by_stride = sorted((dim for dim in range(out.ndim) if out.shape[dim] > 1), key=strides.__getitem__)
        while by_stride and (strides[by_stride[0]] - span) * out.itemsize <= _SHORT_RUN_BYTES:
            dim = by_stride.pop(0)
            steps[dim] = strides[dim]
            span += (out.shape[dim] - 1) * strides[dim]
        windows = math.prod(out.shape[dim] for dim in by_stride)
        if out.size > 1 and windows * (span * out.itemsize + 64) > 2 * BLOCK_BYTES:
            dim = max(range(out.ndim), key=lambda dim: (out.shape[dim] - 1) * (strides[dim] or 1))
            first, second = np.split(out, [out.shape[dim] // 2], dim)
            self._gather(start, strides, first)
            return self._gather(start + first.shape[dim] * strides[dim], strides, second)
        for dim in by_stride:
            steps[dim] = starts.size * span
            starts = np.add.outer(np.arange(out.shape[dim]) * strides[dim], starts).reshape(-1)
        values = np.empty(windows * span, out.dtype)
        self.storage.read_windows((starts * out.itemsize).tolist(), values.view(np.uint8).data)
        out[...] = np.lib.stride_tricks.as_strided(values, out.shape, [step * out.itemsize for step in steps])


class InMemory(LazyTensor):
    """A small tensor whose values are already read or computed."""

    __slots__ = ("_bits",)

    def __init__(self, bits: np.ndarray, dtype: DType, shape: Iterable[int]) -> None:
        super().__init__(dtype, shape)
        self._bits = bits

    @classmethod
    def of_array(cls, array: np.ndarray) -> "InMemory":
        dtype = DTYPES[array.dtype.name]
        return cls(np.ascontiguousarray(array, dtype.numpy).reshape(-1).view(dtype.bits), dtype, array.shape)

    @classmethod
    def of_tensor(cls, tensor: "torch.Tensor") -> "InMemory":
        return cls(to_bits(tensor), dtype_of(tensor.dtype), tensor.shape)

    def fill(self, start: int, out: np.ndarray) -> None:
        out[:] = self._bits[start : start + out.size]


class Zeros(LazyTensor):
    """A tensor of zeros, which takes no memory."""

    __slots__ = ()

    def fill(self, start: int, out: np.ndarray) -> None:
        out[:] = 0


class Chain(LazyTensor):
    """The elements of several tensors end to end."""

    __slots__ = ("_parts", "_starts")

    def __init__(self, parts: Sequence[LazyTensor]) -> None:
        self._parts = parts
        self._starts = [0, *itertools.accumulate(part.numel for part in parts)]
        super().__init__(parts[0].dtype, self._starts[-1:])

    def storages(self) -> Iterator[Storage]:
        return itertools.chain.from_iterable(part.storages() for part in self._parts)

    def fill(self, start: int, out: np.ndarray) -> None:
        parts = bisect.bisect_left(self._starts, start + len(out)) - bisect.bisect_right(self._starts, start) + 1
        if parts < _MANY_PARTS:
            return self._fill(start, out)
        with _SHORT_READS.turn(parts):
            self._fill(start, out)

    def _fill(self, start: int, out: np.ndarray) -> None:
        starts, done = self._starts, 0
        while done < len(out):
            part = bisect.bisect_right(starts, start + done) - 1
            stop = starts[part + 1] - start
            self._parts[part].fill(start + done - starts[part], out[done:stop])
            done = stop

    def storages_of(self, start: int, stop: int) -> Iterator[Storage]:
        first, last = bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        return itertools.chain.from_iterable(part.storages() for part in self._parts[first:last])


class Span(LazyTensor):
    """A row-major run of another tensor's elements, in a shape of its own."""

    __slots__ = ("_start", "base")

    def __init__(self, base: LazyTensor, shape: Iterable[int], start: int = 0) -> None:
        super().__init__(base.dtype, shape)
        self.base, self._start = base, start

    def storages(self) -> Iterator[Storage]:
        if isinstance(self.base, Chain):
            return self.base.storages_of(self._start, self._start + self.numel)
        return self.base.storages()

    def item(self) -> Any:
        return super().item() if self._start else self.base.item()

    def fill(self, start: int, out: np.ndarray) -> None:
        self.base.fill(self._start + start, out)

    def fill_box(self, offsets: Shape, out: np.ndarray) -> None:
        if self.shape == self.base.shape:
            return self.base.fill_box(offsets, out)
        super().fill_box(offsets, out)


class Window(LazyTensor):
    """A box of another tensor."""

    __slots__ = ("_base", "_corner")

    def __init__(self, base: LazyTensor, corner: Shape, shape: Iterable[int]) -> None:
        super().__init__(base.dtype, shape)
        self._base, self._corner = base, corner

    def storages(self) -> Iterator[Storage]:
        return self._base.storages()

    def fill_box(self, offsets: Shape, out: np.ndarray) -> None:
        self._base.fill_box(tuple(map(int.__add__, self._corner, offsets)), out)


class Mosaic(LazyTensor):
    """Tensors side by side, each at its offsets. The caller makes sure that they cover the shape."""

    __slots__ = ("_rows", "_search", "tiles")

    def __init__(self, dtype: DType, shape: Iterable[int], tiles: Sequence[tuple[Shape, LazyTensor]]) -> None:
        super().__init__(dtype, shape)
        self.tiles = tiles
        self._search: boxes.BoxSearch | None = None
        self._rows: list[Chain] | None = None  # the tiles end to end, if each has the next whole rows

    def storages(self) -> Iterator[Storage]:
        return itertools.chain.from_iterable(tile.storages() for _, tile in self.tiles)

    def _tiles_near(self, box: boxes.Box) -> Sequence[tuple[Shape, LazyTensor]]:
        if len(self.tiles) <= _FEW_TILES or not self.shape or box[1] == self.shape:
            return self.tiles
        if self._search is None:
            self._search = boxes.BoxSearch([(origin, tile.shape) for origin, tile in self.tiles])
        return [self.tiles[position] for position in self._search.near(box)]

    def fill(self, start: int, out: np.ndarray) -> None:
        if len(self.tiles) == 1 and self.tiles[0][1].shape == self.shape:
            return self.tiles[0][1].fill(start, out)
        if self._rows is None:
            self._rows = [Chain([tile for _, tile in self.tiles])] if self._has_rows_in_order() else []
        if self._rows:
            return self._rows[0].fill(start, out)
        super().fill(start, out)

    def _has_rows_in_order(self) -> bool:
        row = 0
        for origin, tile in self.tiles:
            if not origin or origin[0] != row or tile.shape[1:] != self.shape[1:]:
                return False
            row += tile.shape[0]
        return len(self.tiles) > _FEW_TILES

    def fill_box(self, offsets: Shape, out: np.ndarray) -> None:
        for origin, tile in self._tiles_near((offsets, out.shape)):
            if shared := boxes.overlap((offsets, out.shape), (origin, tile.shape)):
                corner, sizes = shared
                tile.fill_box(boxes.relative(corner, origin), out[boxes.index(boxes.relative(corner, offsets), sizes)])


class Gathered(LazyTensor):
    """Rows of another tensor, in any order. Rows that lie close together there are read at once."""

    __slots__ = ("_base", "_rows")

    def __init__(self, base: LazyTensor, rows: np.ndarray) -> None:
        super().__init__(base.dtype, (len(rows), *base.shape[1:]))
        self._base, self._rows = base, rows

    def storages(self) -> Iterator[Storage]:
        return self._base.storages()

    def fill_box(self, offsets: Shape, out: np.ndarray) -> None:
        if not out.size:
            return
        rows = self._rows[offsets[0] : offsets[0] + len(out)]
        first, count = int(rows.min()), int(rows.max() - rows.min()) + 1
        if count > 1 and count * out[0].nbytes > 2 * BLOCK_BYTES:
            half = len(out) // 2
            self.fill_box(offsets, out[:half])
            return self.fill_box((offsets[0] + half, *offsets[1:]), out[half:])
        nearby = np.empty((count, *out.shape[1:]), out.dtype)
        self._base.fill_box((first, *offsets[1:]), nearby)
        np.take(nearby, rows - first, axis=0, out=out, mode="clip")  # the default mode would copy once more


class Transposed(LazyTensor):
    """A matrix with its rows as columns."""

    __slots__ = ("_base",)

    def __init__(self, base: LazyTensor) -> None:
        super().__init__(base.dtype, base.shape[::-1])
        self._base = base

    def storages(self) -> Iterator[Storage]:
        return self._base.storages()

    def fill_box(self, offsets: Shape, out: np.ndarray) -> None:
        box = np.empty(out.shape[::-1], out.dtype)
        self._base.fill_box(offsets[::-1], box)
        out[...] = box.T


class Computed(LazyTensor):
    """An elementwise torch function of another tensor."""

    __slots__ = ("_base", "_function")

    def __init__(self, base: LazyTensor, dtype: DType, function: Callable[["torch.Tensor"], "torch.Tensor"]) -> None:
        super().__init__(dtype, base.shape)
        self._base, self._function = base, function

    def storages(self) -> Iterator[Storage]:
        return self._base.storages()

    def fill(self, start: int, out: np.ndarray) -> None:
        out[:] = to_bits(self._function(to_torch(self._base.run(start, out.size), self._base.dtype)))


def concatenate(parts: Sequence[LazyTensor], dim: int, blocks: Sequence[int] = (1,)) -> LazyTensor:
    """Join tensors on `dim`. Each is cut in the proportions of `blocks`, and all first blocks come first."""
    shape = list(parts[0].shape)

    def corner(offset: int) -> Shape:
        return tuple(offset if d == dim else 0 for d in range(len(shape)))

    tiles, offset = [], 0
    for block, part in itertools.product(range(len(blocks)), parts):
        unit = part.shape[dim] // sum(blocks)
        shape[dim] = unit * blocks[block]
        tiles.append((corner(offset), Window(part, corner(unit * sum(blocks[:block])), shape)))
        offset += shape[dim]
    shape[dim] = offset
    return Mosaic(parts[0].dtype, shape, tiles)


def narrow(tensor: LazyTensor, dim: int, indices: range) -> LazyTensor:
    """A consecutive range of one dimension."""
    corner, shape = [0] * len(tensor.shape), list(tensor.shape)
    corner[dim], shape[dim] = indices.start, len(indices)
    return Window(tensor, tuple(corner), shape)


def scaled(tensor: LazyTensor, factor: float) -> LazyTensor:
    return Computed(tensor, FLOAT32, lambda values: values.float() * factor)
