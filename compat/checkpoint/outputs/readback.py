"""Open the finished output as any source is opened, and check that every name leads to the bytes written for it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from compat.checkpoint.containers.any_file import Container, read_file
from compat.checkpoint.containers.dcp_data import Chunk
from compat.checkpoint.containers.objects import children, tensors_in
from compat.checkpoint.containers.torch_file import NotACheckpointError
from compat.checkpoint.errors import CheckpointError, DestinationError, UnsupportedError
from compat.checkpoint.outputs import judge
from compat.checkpoint.outputs.plan import OutputPlan
from compat.checkpoint.outputs.writer import Checksums
from compat.checkpoint.plumbing.garbage_collection import collector_paused
from compat.checkpoint.stores import Location
from compat.checkpoint.tensors.compare import alike, same_value
from compat.checkpoint.tensors.lazy import LazyTensor, Mosaic
from compat.checkpoint.tensors.storage import SourceFile

_MOST_DAMAGED = 4  # bytes; more than this is another order of the same keys, which also changes a checksum twice


@collector_paused()
def require_as_planned(plan: OutputPlan, folder: Location, checksums: Checksums) -> None:
    """Check every file of the plan.

    The tensors' bytes were read back as they were written, so only their places are left to check.
    """
    written = _Written(plan, checksums)
    try:
        containers = [read_file(folder / name) for name in plan.trees]
        problem = next(_problems(plan, folder, containers, written), None)
    except NotACheckpointError as error:
        problem = error.cause
    except UnsupportedError as error:  # past a limit, which is no fault of the disk
        raise judge.unloadable(f"it {error.cause}") from None
    except CheckpointError as error:
        problem = error.cause
    if problem is not None:
        raise DestinationError(
            f"does not read back as it was written: {problem}", advice="Check the disk, or use another."
        )
    judge.require_loadable(plan, containers)


def _problems(plan: OutputPlan, folder: Location, containers: list[Container], written: "_Written") -> Iterator[str]:
    for planned in plan.files:
        if (folder / planned.name).status().size != planned.size:
            yield f"{planned.name} has another size"
        elif not planned.extents and planned.name not in plan.trees:  # such as a config, which no reader of ours opens
            file = SourceFile(folder / planned.name)
            if any(file.read(offset, len(data)) != data for offset, data in planned.frames([])):
                yield f"{planned.name} has other bytes"
    for container, tree in zip(containers, plan.trees.values(), strict=True):
        yield from _differences(tree, container.tree, "", written, set())
    for name in written.unreached_files:
        yield f"nothing leads to the tensors in {name}"
    for planned in plan.files:
        yield from _objections_of_safetensors(folder / planned.name)


def changed_frames(plan: OutputPlan, containers: Sequence[Container]) -> Iterator[str]:
    """Compare the bytes between the tensors of a stored output, of which we read only some and torch reads all.

    That is possible where every tensor lies as the plan has it. Another release may have laid the files out otherwise.
    """
    stored = {file.path.name: file for container in containers for file in (container.file, *container.members)}
    if len(plan.files) == len(stored) == 1:
        stored = {plan.files[0].name: containers[0].file}
    files = [planned for planned in plan.files if planned.name not in plan.side_files]
    if not all(container.is_converted or container.kind.is_chunked for container in containers):
        return
    if any(planned.name not in stored or stored[planned.name].size != planned.size for planned in files):
        return
    for tensor in tensors_in([container.tree for container in containers]):
        for _, tile in tensor.tiles if isinstance(tensor, Mosaic) else ():
            if isinstance(tile, Chunk):
                tile.opened()  # which adds its storage to its file's
    for planned in files:
        file = stored[planned.name]
        crcs = {storage.offset: storage.crc for storage in file.storages if storage.nbytes}
        checksums = [crcs.get(extent.offset) if extent.tensor.numel else 0 for extent in planned.extents]
        if None in checksums:
            return
        frames = planned.frames([checksum or 0 for checksum in checksums])
        changed = sum(
            a != b
            for offset, data in frames
            if (held := file.read(offset, len(data))) != data
            for a, b in zip(held, data, strict=True)
        )
        if 0 < changed <= _MOST_DAMAGED:
            yield f"{file.path.name} has changed outside its tensors, where other tools may stumble"


class _Written:
    """The tensors that this process wrote, by their file and offset."""

    def __init__(self, plan: OutputPlan, checksums: Checksums) -> None:
        self._at = {
            (planned.name, extent.offset): (extent.tensor, checksum)
            for planned, extent_checksums in zip(plan.files, checksums, strict=True)
            for extent, checksum in zip(planned.extents, extent_checksums, strict=True)
            if extent.tensor.numel
        }
        self._tensors = {tensor for tensor, _ in self._at.values()}
        self.unreached_files = {name for name, _ in self._at}

    def leads_to(self, got: LazyTensor, want: LazyTensor) -> bool:
        """Whether a tensor that was read lies where `want` was written. Other ranks answer for their own chunks."""
        if want in self._tensors or not want.numel:
            return self._lies_at(got, want)
        if not isinstance(got, Mosaic) or not isinstance(want, Mosaic):
            return False
        chunks = dict(got.tiles)
        written_here = [(corner, chunk) for corner, chunk in want.tiles if chunk in self._tensors]
        return all(corner in chunks and self._lies_at(chunks[corner], chunk) for corner, chunk in written_here)

    def _lies_at(self, got: LazyTensor, want: LazyTensor) -> bool:
        storages = [storage for storage in got.storages() if storage.nbytes]
        for storage in storages:
            place = storage.file.path.name, storage.offset
            tensor, checksum = self._at.get(place, (None, None))
            if tensor is not want or storage.crc not in (None, checksum):
                return False
            self.unreached_files.discard(place[0])
        return sum(storage.nbytes for storage in storages) == want.nbytes


def _differences(want: Any, got: Any, path: str, written: _Written, seen: set[int]) -> Iterator[str]:
    if isinstance(want, LazyTensor):
        if not isinstance(got, LazyTensor) or not alike(want, got) or not written.leads_to(got, want):
            yield f"{path} is not the tensor that was written"
    elif isinstance(want, str | int | float | bytes | None):
        if not same_value(want, got):
            yield f"{path} has another value"
    elif id(want) not in seen:
        seen.add(id(want))
        got_members = _members(got)
        for key, member in _members(want).items():
            yield from _differences(member, got_members.get(key), f"{path}.{key}".lstrip("."), written, seen)


def _members(value: Any) -> dict[Any, Any]:
    """The members of a container or an object, by name where they have a plain one, and otherwise by position."""
    if isinstance(value, dict) and all(isinstance(key, str | int) for key in value):
        return value
    return {} if isinstance(value, set | frozenset) else dict(enumerate(children(value)))


def _objections_of_safetensors(file: Location) -> Iterator[str]:
    """Its own library has the last word on whether a local file is valid."""
    if file.suffix != ".safetensors" or not isinstance(file.path, Path):
        return
    import safetensors

    try:
        with safetensors.safe_open(file.path, "numpy"):
            pass
    except safetensors.SafetensorError as error:
        yield str(error)
    except (MemoryError, OSError):
        return  # it maps the whole file, which a limit on address space or the file system may forbid
