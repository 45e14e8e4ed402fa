"""What `verify` finds at a destination: which outputs lie there, and in which form each was written."""

from dataclasses import replace
from typing import NamedTuple

from compat.checkpoint.containers.any_file import Container
from compat.checkpoint.containers.torch_file import Writer
from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import MissingError
from compat.checkpoint.models import config_files
from compat.checkpoint.options import option
from compat.checkpoint.outputs import meta, pt, safetensors
from compat.checkpoint.outputs.formats import Output, format_named
from compat.checkpoint.outputs.stored import StoredOutput, file_output, folder_outputs, stored_as
from compat.checkpoint.stores import Location


class FoundOutputs(NamedTuple):
    """The outputs at a destination."""

    to_compare: list[StoredOutput]  # empty if it holds nothing that `convert` can have written
    left_alone: list[str]  # the names of files beside a model that may be outputs too, or else adapters


def outputs_at(destination: Location, format_name: str | None) -> FoundOutputs:
    """All outputs at a destination, or only those of the format that the user picked."""
    if format_name is not None:
        return FoundOutputs(_outputs_in_format(destination, format_name), [])
    outputs = _all_outputs(destination)
    if not any(output.format.config_name for output in outputs):
        return FoundOutputs(outputs, [])
    # A model's folder often has more safetensors files, such as an adapter.
    of_the_folder = folder_outputs(destination, destination.names())
    further = [output for output in outputs if output not in of_the_folder and output.format is safetensors.FORMAT]
    return FoundOutputs([output for output in outputs if output not in further], [file.names[0] for file in further])


def _outputs_in_format(destination: Location, format_name: str) -> list[StoredOutput]:
    format = format_named(format_name)
    if destination.is_folder() and (stored := stored_as(format, destination, destination.names())) is not None:
        return [stored]
    outputs = [output for output in _all_outputs(destination) if output.format is format]
    may_be_saved_by_torch = format is pt.FORMAT and destination.is_file()
    if not outputs and not may_be_saved_by_torch:
        raise _no_such_output(destination, format_name)
    return outputs


def _all_outputs(destination: Location) -> list[StoredOutput]:
    """The outputs that a folder is as a whole, and then each other file in it that is one."""
    if not destination.is_folder():
        stored = file_output(destination)
        return [] if stored is None else [stored]
    names = destination.names()
    outputs = folder_outputs(destination, names)
    taken = {name for output in outputs for name in output.names}
    for name in names:
        if not name.startswith(".") and name not in taken and (stored := file_output(destination / name)) is not None:
            outputs.append(stored)
    return outputs


def output_as_asked(output: Output) -> StoredOutput:
    """The files at a destination that have the format and the form of `output`."""
    destination = output.destination
    stored = None
    if output.is_folder and destination.is_folder():
        stored = stored_as(output.format, destination, destination.names())
    elif not output.is_folder and destination.is_file():
        stored = StoredOutput(output.format, destination.parent, [destination.name])
    if stored is None:
        raise _no_such_output(destination, output.format.name)
    return stored


def _no_such_output(destination: Location, format_name: str) -> MissingError:
    cause = f"holds no output in the format {format_name}" if destination.exists() else "does not exist"
    return MissingError(cause, file=destination, advice=f"Correct the path, or {option('format')}.")


def is_a_trainers_dcp(folder: Container) -> bool:
    """Whether a dcp folder has neither our keys nor only weights, so that `convert` cannot have written it."""
    tree = folder.tree
    if isinstance(tree.get("model"), dict):
        return "extra" not in tree
    return any(isinstance(value, dict) and not key.endswith("_extra_state") for key, value in tree.items())


def as_plain_output(stored: StoredOutput, first_file: Container, source: Checkpoint) -> StoredOutput | None:
    """What looks like a model's folder as the plain output that it is, if the user has put the config beside it."""
    config_name = stored.format.config_name
    if config_name is None or first_file.notes.side_files or not (stored.folder / config_name).exists():
        return None
    if not isinstance(first_file.tree, dict) or first_file.tree.keys() != source.weights.keys():
        return None
    sources_config = source.origin.side_files.get(config_name)
    if stored.format is not meta.FORMAT:
        return replace(stored, format=safetensors.FORMAT) if sources_config is None else None
    is_another_config = sources_config is not None and (
        config_files.read_bytes(sources_config) != config_files.read_bytes(stored.folder / config_name)
    )
    if is_another_config or first_file.writer is not Writer.OWN_ENVELOPE:
        return None
    return replace(stored, format=pt.FORMAT)
