"""What an output may replace: the files of the one checkpoint at its destination. Never another, and never a source."""

import contextlib
from collections.abc import Iterable, Sequence

from compat.checkpoint.containers.notes import Notes
from compat.checkpoint.containers.torch_file import ZIP_MAGIC, Writer, is_old_container, writer_of
from compat.checkpoint.errors import CheckpointError, DestinationError, listing, writing_to
from compat.checkpoint.models.config_files import CONFIG, PARAMS
from compat.checkpoint.options import Reading, option
from compat.checkpoint.outputs import dcp, side_files
from compat.checkpoint.outputs.formats import Output
from compat.checkpoint.outputs.plan import OutputPlan
from compat.checkpoint.outputs.stored import StoredOutput, file_output, folder_outputs, stored_as
from compat.checkpoint.policy import assumptions
from compat.checkpoint.sources.reader import OpenSource
from compat.checkpoint.sources.saved.opened_files import OpenedFiles
from compat.checkpoint.stores import Location, tar
from compat.checkpoint.stores.stage import Claim
from compat.checkpoint.stores.store import Kind

_ANOTHER_PATH = "Choose another path."


class TakenError(DestinationError):
    """Something is at the destination, and the user has not allowed its replacement."""


def claim_of(output: Output) -> Claim:
    destination = output.destination

    def require_free() -> None:
        if output.format is dcp.FORMAT and destination.is_folder() and dcp.are_only_remains(destination.names()):
            return
        if not output.writing.overwrite:
            advice = f"Pass {option('overwrite')}, or choose another path."
            raise TakenError("already exists", file=destination, advice=advice)
        if destination.kind() is Kind.OTHER:
            raise DestinationError("is not a regular file", file=destination, advice=_ANOTHER_PATH)
        if output.is_folder and destination.is_file() and not _may_be_a_checkpoint(destination):
            cause = "is a file that holds no checkpoint, and the output is a folder"
            raise DestinationError(cause, file=destination, advice=_ANOTHER_PATH)

    return Claim(destination, output.is_folder, require_free)


def _may_be_a_checkpoint(file: Location) -> bool:
    is_named_so = assumptions.CHECKPOINT_SUFFIX.search(file.name)
    return bool(is_named_so) or not file.status().size or file_output(file) is not None or may_be_a_source(file)


def require_fitting_neighbours(output: Output, plan: OutputPlan) -> None:
    """One file may be the weights of a model's folder, whose config then stays."""
    file = output.destination
    if not output.is_folder and file.is_file():
        with contextlib.suppress(OSError):
            _require_fitting_config(file.parent, file.parent.names(), [file.name], plan, is_one_file=True)


def replaced_by(output: Output, plan: OutputPlan, names: Sequence[str]) -> list[str]:
    """Of the names in the destination's folder, those that go. Refuses where what stays cannot be the new model's."""
    folder = output.destination
    if not output.is_folder:
        return _whole_folder(folder, names)
    earlier = stored_as(output.format, folder, names)
    if output.format.config_name is not None:
        old = _files_of_the_old_model(output, plan, names, earlier)
    elif earlier is not None:
        old = list(earlier.names)
    else:
        old = _files_of_the_only_checkpoint(folder, names, [file.name for file in plan.files])
    written = {file.name for file in plan.files}
    old += [name for name in names if name in written and name not in old]
    if output.format.config_name is None:
        _require_fitting_config(folder, names, old, plan)
    for name in old:
        if (folder / name).is_folder() and not (folder / name).is_link():
            raise DestinationError(f"has a folder called {name}, where the output has a file", advice=_ANOTHER_PATH)
    for name in names:
        if name not in old and output.format.is_in_the_way(name):
            cause = f"has {name}, which would stay, and which the format's own tool would take for the weights"
            raise DestinationError(cause, advice="Move that out of the folder, or choose another path.")
    return old


def _whole_folder(folder: Location, names: Sequence[str]) -> list[str]:
    """A file can take the place of a folder only if nothing but one checkpoint is lost with it."""
    outputs = folder_outputs(folder, names)
    old = outputs[0].names if len(outputs) == 1 and outputs[0].format.config_name is None else ()
    for name in names:
        if name not in old or (folder / name).is_folder():
            cause = f"is a folder with more than a checkpoint in it, such as {name}"
            raise DestinationError(cause, advice="Choose another path: the output is one file.")
    return list(old)


def _files_of_the_old_model(
    output: Output, plan: OutputPlan, names: Sequence[str], earlier: StoredOutput | None
) -> list[str]:
    """Weights in another format stay, as in a published model's folder."""
    folder, format = output.destination, output.format
    rivals = [
        other for other in folder_outputs(folder, names) if other.format.config_name not in (None, format.config_name)
    ]
    old_notes, rival_notes = earlier.notes() if earlier else Notes(), rivals[0].notes() if rivals else Notes()
    if earlier is None and format.config_name in names:
        side_files.require_a_models_config(folder / str(format.config_name))
    side = side_files.replaced(folder, names, plan, old_notes, rival_notes)
    if plan.content is not None and (gone := [name for name in side if name not in plan.side_files]):
        plan.content.findings.notice(f"The older model's tokenizer or other files went with it: {listing(gone, None)}.")
    described = [name for name in (format.config_name, *format.outdates) if name is not None and name in names]
    return [*described, *(earlier.names if earlier else ()), *side]


def _require_fitting_config(
    folder: Location, names: Sequence[str], old: Sequence[str], plan: OutputPlan, is_one_file: bool = False
) -> None:
    """A config beside plain weights stays, so it has to describe the new ones as it did the `old`."""
    has_config = not {CONFIG, PARAMS}.isdisjoint(names)
    for model in folder_outputs(folder, names) if has_config else ():
        if model.format.config_name not in names or set(model.names).isdisjoint(old):
            continue
        with contextlib.suppress(CheckpointError):
            entries = [folder / name for name in model.format.entries(model.names)]
            reading = Reading(weights_only=True, tensor_parallel=plan.tensor_parallel, partial=True, checklist=False)
            shapes = OpenSource(entries, alone=True).read(reading).shapes
            is_whole_output = bool(model.notes().side_files) and not is_one_file
            if plan.content is not None and shapes.items() <= plan.content.shapes.items() and not is_whole_output:
                continue
        raise DestinationError(
            f"holds a model's weights, and its {model.format.config_name} would stay beside others",
            advice=f"Convert with {option('format', model.format.name)}, or choose another path.",
        )


def _files_of_the_only_checkpoint(folder: Location, names: Sequence[str], written: Sequence[str]) -> list[str]:
    """An output of another plain format yields. Any other weights show that the folder is not for this checkpoint."""
    plain = [output for output in folder_outputs(folder, names) if output.format.config_name is None]
    old = list(plain[0].names) if len(plain) == 1 else []
    for name in names:
        if name not in old and name not in written and _holds_weights(folder / name):
            raise DestinationError(
                f"is a folder with another checkpoint in it, {name}, and readers could not tell which is meant",
                advice="Give the output a folder of its own.",
            )
    return old


def _holds_weights(file: Location) -> bool:
    if not (assumptions.CHECKPOINT_SUFFIX.search(file.name) or file.suffix == ".bin") or not file.is_file():
        return False
    try:
        return any(weights.is_certain for weights in OpenedFiles().open(file).weights.values())
    except CheckpointError:
        return False


def may_be_a_source(destination: Location) -> bool:
    """Whether torch or tar made this file, as opposed to an earlier run. In a source folder it has to be read."""
    if not destination.is_file():
        return False
    start = bytearray(tar.HEAD_BYTES)
    with writing_to(destination), destination.store.open(destination.path) as reader:
        reader.read_into(0, memoryview(start))
    head = bytes(start)
    is_torchs = writer_of(head) is Writer.TORCH and (head.startswith(ZIP_MAGIC) or is_old_container(head))
    return is_torchs or tar.is_tar(head)


def require_apart(destination: Location, sources: Iterable[Location]) -> None:
    """Refuse a destination that is a source or holds one, however the two are spelled."""
    if not destination.exists():
        return
    seen: set[Location] = set()
    for source in sources:
        for place in (source.resolved(), source.absolute()):
            while place not in seen:
                seen.add(place)
                if place.is_same(destination):
                    cause = f"would replace the source {source}, and sources are never written to"
                    raise DestinationError(cause, file=destination, advice=_ANOTHER_PATH)
                place = place.parent
