"""The files that describe a model, beside its weights."""

from typing import Any

from compat.checkpoint import assumptions
from compat.checkpoint.containers.safetensors_file import read_json
from compat.checkpoint.errors import DamagedError, blaming
from compat.checkpoint.stores import Location
from compat.checkpoint.tensors.storage import SourceFile


def beside(weights: Location, name: str) -> Location | None:
    """The file of this name that goes with a file of weights, if there is one."""
    folder = weights.parent
    folders = (
        [folder, folder.absolute().parent] if assumptions.PART_FOLDER.fullmatch(folder.absolute().name) else [folder]
    )
    return next((own / name for own in folders if (own / name).exists()), None)


def read_object(path: Location) -> dict[str, Any]:
    """The JSON object in a file."""
    with blaming(path):
        file = SourceFile(path)
        try:
            content = read_json(file, 0, file.size)
        except (RecursionError, ValueError) as error:
            raise DamagedError(
                f"is not valid JSON ({str(error)[:100]})", advice="Correct it, or get it again."
            ) from None
        if not isinstance(content, dict):
            raise DamagedError("is not valid JSON for settings: it is no object", advice="Correct it, or get it again.")
        return content
