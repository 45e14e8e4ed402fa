"""What an output may replace: the one checkpoint at its destination, and never a source."""

from collections.abc import Iterable

from compat.checkpoint.containers.torch_file import ZIP_MAGIC, Writer, is_old_container, writer_of
from compat.checkpoint.errors import DestinationError, writing_to
from compat.checkpoint.outputs.formats import FORMATS, Output
from compat.checkpoint.stores import Location, tar
from compat.checkpoint.stores.store import Kind, Stage


def stage_for(output: Output, overwrite: bool) -> Stage:
    return output.destination.store.stage(output.destination, lambda: require_free(output, overwrite))


def require_free(output: Output, overwrite: bool) -> None:
    """Refuse a destination that exists, or a folder whose replacement would delete other things."""
    destination = output.destination
    if not destination.exists():
        return
    if not overwrite:
        raise DestinationError("already exists", file=destination, advice="Pass --overwrite, or choose another path.")
    if destination.kind() is Kind.OTHER:
        raise DestinationError("is not a regular file", file=destination, advice="Choose another path.")
    with writing_to(destination):
        if destination.is_folder() and not output.format.carries_other_files and (others := _other_names(destination)):
            cause = f"is a folder with more than a checkpoint in it, such as {others[0]}"
            raise DestinationError(cause, advice="Choose another path: this one would be replaced.")


def _other_names(folder: Location) -> list[str]:
    """What is in a folder besides the files of one output."""
    own = max((format.files_in(folder) for format in FORMATS.values()), key=len)
    return [name for name in folder.names() if name not in own or (folder / name).is_folder()]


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
                    raise DestinationError(cause, file=destination, advice="Choose another path.")
                place = place.parent
