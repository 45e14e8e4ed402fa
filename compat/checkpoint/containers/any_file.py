"""Tell the containers apart by their first bytes."""

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from compat.checkpoint.containers import dcp_folder, kinds, metadata_file, safetensors_file, torch_file
from compat.checkpoint.containers.kinds import ContainerKind
from compat.checkpoint.containers.notes import Notes
from compat.checkpoint.containers.repeats import Repeats
from compat.checkpoint.containers.torch_file import Writer
from compat.checkpoint.errors import DamagedError, blaming
from compat.checkpoint.stores import Location, tar
from compat.checkpoint.tensors.storage import SourceFile, Storage

_LFS_POINTER = b"version https://git-lfs"
_PICKLES = tuple(pickle.PROTO + bytes([protocol]) for protocol in range(2, 6))


class Container(NamedTuple):
    """What a file holds."""

    tree: Any
    kind: ContainerKind
    file: SourceFile
    members: Sequence[SourceFile] = ()  # the files that hold the tensors, if this one is an index
    is_native: bool = False  # it is one of our outputs, or a dcp folder
    differs_at: Sequence[tuple] = ()  # the paths at which it has the first of several ranks' different values
    writer: Writer = Writer.TORCH  # of a zip
    notes: Notes = Notes()
    saved_as: str | None = None  # the file's name, without its suffix, when torch.save wrote it
    is_of_one_rank: bool = False  # it says that it has one rank's slices, and not how large the tensors are
    writers: int = 1  # the ranks that wrote a dcp folder

    @property
    def is_converted(self) -> bool:
        """Whether we wrote this zip, in any envelope. It then holds no shards."""
        return self.writer is not Writer.TORCH

    @property
    def storages(self) -> list[Storage]:
        return [storage for file in (self.file, *self.members) for storage in file.storages]


def read_file(path: Location, repeats: Repeats | None = None, members: Sequence[Location] = ()) -> Container:
    """`members` are the files that are there of those behind an index. Without them, all that it lists are read."""
    file = SourceFile(path)
    with blaming(path):
        if dcp_folder.is_index(path.name):
            folder = dcp_folder.read_dcp(file, [member.name for member in members])
            return Container(
                folder.tree, folder.kind, file, folder.files, True, folder.differs_at, writers=folder.writers
            )
        if path.name.endswith(safetensors_file.INDEX_SUFFIX):
            return _read_indexed(file, set(members))
    return _read_single(file, repeats)


def read_json_file(path: Location) -> Container:
    """A file of plain values, such as a trainer's counters."""
    file = SourceFile(path)
    with blaming(path):
        return Container(metadata_file.read_json_file(file), kinds.SHARD_METADATA, file)


def _read_indexed(index: SourceFile, present: set[Location]) -> Container:
    paths = {
        name: path for name, path in safetensors_file.indexed_files(index).items() if path in present or not present
    }
    members = {path: _read_single(SourceFile(path)) for path in dict.fromkeys(paths.values())}
    tree = safetensors_file.indexed_tensors(index, paths, {path: member.tree for path, member in members.items()})
    kind = next((member.kind for member in members.values()), kinds.SAFETENSORS)
    notes = next((member.notes for member in members.values()), Notes())
    return Container(tree, kind, index, [member.file for member in members.values()], notes=notes)


def _read_single(file: SourceFile, repeats: Repeats | None = None) -> Container:
    head = file.read(0, min(file.size, 64))
    with blaming(file.path):
        if head.startswith(torch_file.ZIP_MAGIC):
            tree, writer = torch_file.read_zip(file, repeats=repeats), torch_file.writer_of(head)
            notes = Notes() if writer is Writer.TORCH else torch_file.notes_in(file)
            return Container(
                tree,
                kinds.TORCH_ZIP,
                file,
                is_native=writer is Writer.NATIVE,
                writer=writer,
                notes=notes,
                saved_as=torch_file.saved_name(file, head),
            )
        if torch_file.is_old_container(head):
            return Container(torch_file.read_old_container(file), kinds.OLD_TORCH, file)
        if safetensors_file.is_safetensors(head):
            tensors, notes, is_of_one_rank = safetensors_file.read_safetensors(file)
            return Container(tensors, kinds.SAFETENSORS, file, notes=notes, is_of_one_rank=is_of_one_rank)
        if metadata_file.is_metadata(file):
            return Container(metadata_file.read_metadata(file), kinds.SHARD_METADATA, file)
        if head.startswith(_LFS_POINTER):
            raise DamagedError(
                "is a Git LFS pointer, not the file itself", advice="Run `git lfs pull` in its repository."
            )
        if not head:
            raise torch_file.NotACheckpointError("is empty: it was truncated, or never written")
        if refusal := tar.compression_of(file.path, head):
            raise torch_file.NotACheckpointError(refusal[0], advice=refusal[1])
        if tar.is_tar(file.read(0, min(file.size, tar.HEAD_BYTES))):
            raise torch_file.NotACheckpointError("is a tar archive", advice="Name it as the source, or unpack it.")
        if head.startswith(_PICKLES):
            advice = "If pickle.dump wrote it, load it with pickle.load and save it with torch.save. Or copy it again."
            raise torch_file.NotACheckpointError("is a plain pickle, or is corrupt", advice=advice)
        raise torch_file.NotACheckpointError("is not a file that torch.save or safetensors wrote, or is corrupt")
