"""Between the two ways to address part of a tensor: a run of elements in row-major order, and a box."""

import bisect
import math
import operator
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

Shape = tuple[int, ...]
Box = tuple[Shape, Shape]  # offsets and sizes


def row_major_strides(shape: Shape) -> Shape:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size or 1
    return tuple(reversed(strides))


def is_row_major(shape: Shape, strides: Shape) -> bool:
    steps = zip(shape, strides, row_major_strides(shape), strict=True)
    return 0 in shape or all(size == 1 or stride == expected for size, stride, expected in steps)


def boxes_of_run(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The few boxes that, one after another, hold the elements from `start` to `stop`."""
    if not shape:
        yield (), ()
        return
    strides = row_major_strides(shape)
    while start < stop:
        offsets = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        dim = next(d for d, stride in enumerate(strides) if start % stride == 0 and stride <= stop - start)
        count = min((stop - start) // strides[dim], shape[dim] - offsets[dim])
        yield offsets, (*[1] * dim, count, *shape[dim + 1 :])
        start += count * strides[dim]


def tiles(shape: Shape, most: int) -> Iterator[tuple[int, Box]]:
    """Cut a tensor into boxes of at most `most` elements that are runs too. Each comes with its first element."""
    total = math.prod(shape)
    if total <= most:
        yield 0, ((0,) * len(shape), shape)
        return
    start = 0
    while start < total:
        box = next(boxes_of_run(shape, start, min(start + most, total)))
        yield start, box
        start += math.prod(box[1])


def overlap(first: Box, second: Box) -> Box | None:
    starts = tuple(map(max, first[0], second[0]))
    stops = map(min, map(operator.add, *first), map(operator.add, *second))
    sizes = tuple(map(operator.sub, stops, starts))
    return (starts, sizes) if min(sizes, default=1) > 0 else None


def tile_exactly(boxes: Iterable[Box], shape: Shape) -> bool:
    """Whether each element of the shape is in one box, and the boxes hold nothing else. It takes linear time.

    Every coordinate is moved to a random place. Only boxes that tile the shape then still add up to its volume,
    except with a chance of about 2 ** -60.
    """
    axes: list[dict[int, int]] = [defaultdict(lambda: int.from_bytes(os.urandom(8), "little")) for _ in shape]

    def volume(offsets: Shape, sizes: Shape) -> int:
        product = 1
        for axis, offset, size in zip(axes, offsets, sizes, strict=True):
            product *= axis[offset + size] - axis[offset]
        return product

    return sum(volume(*box) for box in boxes) == volume((0,) * len(shape), shape)


class BoxSearch:
    """Finds which of many boxes may overlap another, along the dimension on which they are cut most often."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        dims = range(len(boxes[0][0]))
        self._dim = dim = max(dims, key=lambda dim: len({offsets[dim] for offsets, _ in boxes}))
        self._order = sorted(range(len(boxes)), key=lambda position: boxes[position][0][dim])
        self._starts = [boxes[position][0][dim] for position in self._order]
        self._longest = max(sizes[dim] for _, sizes in boxes)

    def near(self, box: Box) -> list[int]:
        """The positions of all boxes that overlap this one, and perhaps of a few more."""
        start, size = box[0][self._dim], box[1][self._dim]
        first = bisect.bisect_right(self._starts, start - self._longest)
        return self._order[first : bisect.bisect_left(self._starts, start + size)]


def relative(offsets: Shape, origin: Shape) -> Shape:
    return tuple(map(operator.sub, offsets, origin))


def index(offsets: Shape, sizes: Shape) -> tuple:
    """A NumPy index that gives a view of the box, even with no dimensions."""
    return (*map(slice, offsets, map(operator.add, offsets, sizes)), ...)
