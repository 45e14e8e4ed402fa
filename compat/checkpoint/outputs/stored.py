"""The outputs that lie at a destination. `convert`, `save` and `verify` all learn here which files are whose."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from compat.checkpoint.containers import dcp_folder, safetensors_file
from compat.checkpoint.containers.any_file import Container, read_file
from compat.checkpoint.containers.notes import Notes
from compat.checkpoint.containers.torch_file import Writer
from compat.checkpoint.errors import DamagedError, UnsupportedError
from compat.checkpoint.outputs import dcp, meta, pt, safetensors, transformers
from compat.checkpoint.outputs.format import Format
from compat.checkpoint.stores import Location
from compat.checkpoint.tensors.storage import SourceFile


@dataclass(frozen=True)
class StoredOutput:
    """The weights of one output. `names` are in `folder`, with the one that readers open first."""

    format: Format
    folder: Location
    names: Sequence[str]

    def open(self) -> list[Container]:
        return [read_file(self.folder / name) for name in self.format.entries(self.names)]

    def notes(self) -> Notes:
        """The notes of its first file of weights that can be read."""
        for name in self.names:
            if not name.endswith(safetensors_file.INDEX_SUFFIX) and (self.folder / name).is_file():
                with contextlib.suppress(DamagedError, UnsupportedError):
                    return read_file(self.folder / name).notes
        return Notes()


def stored_as(format: Format, folder: Location, names: Sequence[str]) -> StoredOutput | None:
    """The output of one format among the names of a folder."""
    files = format.files_in(folder, names)
    return StoredOutput(format, folder, files) if files else None


def folder_outputs(folder: Location, names: Sequence[str]) -> list[StoredOutput]:
    """The outputs that a folder is. A model's weights count as a plain output only without a sign of its config."""
    outputs = [stored_as(dcp.FORMAT, folder, names)]
    for model_format, plain_format in ((transformers.FORMAT, safetensors.FORMAT), (meta.FORMAT, pt.FORMAT)):
        model = stored_as(model_format, folder, names)
        config = model_format.config_name
        is_a_model = model is not None and (config in names or config in model.notes().side_files)
        outputs.append(model if is_a_model else stored_as(plain_format, folder, names))
    return [output for output in outputs if output is not None]


def file_output(file: Location) -> StoredOutput | None:
    """The output that one file is, or is the index of. None for a file that `convert` cannot have written."""
    if dcp_folder.is_index(file.name):
        return StoredOutput(dcp.FORMAT, file.parent, [file.name])
    if pt.writer_at(file) is not Writer.TORCH:
        return StoredOutput(pt.FORMAT, file.parent, [file.name])
    if file.name.endswith(safetensors_file.INDEX_SUFFIX) or _is_safetensors(file):
        return StoredOutput(safetensors.FORMAT, file.parent, [file.name])
    return None


def _is_safetensors(path: Location) -> bool:
    if not path.is_file():
        return False
    file = SourceFile(path)
    return safetensors_file.is_safetensors(file.read(0, min(file.size, 64)))
