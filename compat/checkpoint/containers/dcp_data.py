"""The data files of a dcp folder. An object is a zip; a chunk is one too, or else a tensor of a safetensors file."""

import json
from collections.abc import Iterator
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from compat.checkpoint.containers import safetensors_file
from compat.checkpoint.containers.chunk_frames import ChunkFrame, frame_around
from compat.checkpoint.containers.dcp_index import Place
from compat.checkpoint.containers.repeats import Repeats
from compat.checkpoint.containers.torch_file import read_zip
from compat.checkpoint.errors import DamagedError, blaming
from compat.checkpoint.stores import Location
from compat.checkpoint.tensors.boxes import Box, Shape
from compat.checkpoint.tensors.compare import alike
from compat.checkpoint.tensors.dtypes import DType
from compat.checkpoint.tensors.lazy import LazyTensor
from compat.checkpoint.tensors.storage import SourceFile, Storage

_MOST_CHUNK_SHAPES, _LARGEST_CHUNK_PICKLE = 4096, 512  # chunks of one shape have one pickle

Frames = dict[tuple[str, Shape], ChunkFrame]  # by the dtype and the shape of a chunk


class SavedDataFiles:
    """The files that a folder's metadata names."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._repeats = Repeats(_MOST_CHUNK_SHAPES, _LARGEST_CHUNK_PICKLE)
        self._frames: Frames = {}
        self.by_name: dict[str, SavedDataFile] = {}

    def holding(self, place: Place) -> "SavedDataFile":
        name, start, length = place
        file = self.by_name.get(name) or self._add(name)
        if start + length > file.source.size:
            raise DamagedError("is truncated", file=file.source.path)
        return file

    def _add(self, name: str) -> "SavedDataFile":
        if PurePosixPath(name).name != name or PureWindowsPath(name).name != name:
            raise ValueError("it names a file in another folder")
        self.by_name[name] = SavedDataFile(SourceFile(self._folder / name), self._repeats, self._frames)
        return self.by_name[name]


class SavedDataFile:
    """One rank's file. What is alike in all of a folder's files is shared in `repeats` and `frames`."""

    def __init__(self, source: SourceFile, repeats: Repeats, frames: Frames) -> None:
        self.source, self._repeats, self._frames = source, repeats, frames
        self.nothing_unchecked = Storage(source, 0, 0, crc32(b""))  # stands for the chunks that `read_framed` checked
        self._object_bytes = 0
        self._safetensors: dict[int, dict[tuple[str, Shape], LazyTensor]] = {}

    def read_object(self, place: Place) -> Any:
        """Objects that share bytes would let a small folder take any time and memory."""
        self._object_bytes += place[2]
        if self._object_bytes > self.source.size:
            raise ValueError("its objects overlap")
        return self.read_zip(place)

    def read_zip(self, place: Place) -> Any:
        with blaming(self.source.path):
            return read_zip(self.source, place[1], place[2], self._repeats)

    def remember_frame(self, place: Place, tensor: LazyTensor) -> None:
        """`tensor` is what the zip at this place holds."""
        key = tensor.dtype.name, tensor.shape
        if key in self._frames or len(self._frames) >= _MOST_CHUNK_SHAPES:
            return
        if (frame := frame_around(tensor, place[1], place[2])) is not None:
            self._frames[key] = frame

    def read_framed(self, place: Place, chunk: LazyTensor, out: np.ndarray) -> bool:
        """Read and check all of a chunk at once, if it has the frame of an earlier one."""
        frame = self._frames.get((chunk.dtype.name, chunk.shape))
        return frame is not None and frame.read(self.source, place[1], place[2], out)

    def read_bare(self, place: Place, name: str, corner: Shape) -> LazyTensor:
        """In safetensors form, the places of a file's chunks all start where its one header does."""
        start = place[1]
        if start not in self._safetensors:
            with blaming(self.source.path):
                self._safetensors.setdefault(start, self._by_corner(*safetensors_file.read_from(self.source, start)))
        if (name, corner) not in self._safetensors[start]:
            advice = "In safetensors form, torch keeps one chunk of a tensor in each file. Save it in the default form."
            raise DamagedError(f"lacks the chunk of {name} at {list(corner)}", file=self.source.path, advice=advice)
        return self._safetensors[start][name, corner]

    @staticmethod
    def _by_corner(tensors: dict[str, LazyTensor], metadata: Any) -> dict[tuple[str, Shape], LazyTensor]:
        try:
            saved = json.loads(metadata["DCP_SHARDING_INFO"])
            return {(name, tuple(saved[name]["saved_offsets"])): tensor for name, tensor in tensors.items()}
        except (LookupError, RecursionError, TypeError, ValueError):
            raise DamagedError("is corrupt: its header does not say which chunks it holds") from None


class Chunk(LazyTensor):
    """One saved box of a tensor. Its header is read only when it is needed."""

    __slots__ = ("_corner", "_is_checked", "_name", "_tensor", "file", "place")

    def __init__(self, name: str, dtype: DType, box: Box, file: SavedDataFile, place: Place) -> None:
        self.dtype, self.shape, self.file = dtype, box[1], file
        self._name, self._corner, self.place = name, box[0], place
        self._tensor: LazyTensor | None = None
        self._is_checked = False

    @property
    def is_bare(self) -> bool:
        """Whether it is in safetensors form. A zip is longer than its tensor."""
        return self.place[2] == self.nbytes

    def opened(self) -> LazyTensor:
        if self._tensor is None:
            if self.is_bare:
                tensor = self.file.read_bare(self.place, self._name, self._corner)
            else:
                tensor = self.file.read_zip(self.place)
            if not isinstance(tensor, LazyTensor) or not alike(tensor, self):
                raise DamagedError(f"a chunk of the dcp folder is not the {self!r} that its metadata describes")
            if not self.is_bare:
                self.file.remember_frame(self.place, tensor)
            self._tensor = self._tensor or tensor  # another thread may have been quicker
        return self._tensor

    def storages(self) -> Iterator[Storage]:
        if self._is_checked and self._tensor is None:
            return iter([self.file.nothing_unchecked])
        return self.opened().storages()

    def fill(self, start: int, out: np.ndarray) -> None:
        if self._tensor is None and out.size == self.numel and self.file.read_framed(self.place, self, out):
            self._is_checked = True
        else:
            self.opened().fill(start, out)

    def fill_box(self, offsets: Shape, out: np.ndarray) -> None:
        if self._tensor is None and out.shape == self.shape:
            out[...] = self.run(0, out.size).reshape(self.shape)
        else:
            self.opened().fill_box(offsets, out)
