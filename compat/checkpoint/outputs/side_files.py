"""The config and the tokenizer that a model's folder holds beside its weights."""

from collections.abc import Iterator

from compat.checkpoint.errors import CheckpointError
from compat.checkpoint.models import config_files
from compat.checkpoint.models.export import Export
from compat.checkpoint.outputs.plan import PlannedFile
from compat.checkpoint.stores import Location


def planned(export: Export, config_name: str) -> list[PlannedFile]:
    files = {config_name: config_files.as_json(export.config), **export.tokenizer}
    return [PlannedFile.of_bytes(name, data) for name, data in files.items()]


def differences(export: Export, config_name: str, folder: Location) -> Iterator[str]:
    """How the files in a folder differ from those of an export."""
    found = config_files.read_object(folder / config_name)
    for key, value in export.config.items():
        if key not in found:
            yield f"{config_name}: {key} is missing"
        elif found[key] != value:
            yield f"{config_name}: {key} is {found[key]!r}, not {value!r}"
    yield from (f"{config_name}: {key} is not expected" for key in found if key not in export.config)
    for name, data in export.tokenizer.items():
        try:
            if config_files.read_bytes(folder / name) != data:
                yield f"{name} differs"
        except CheckpointError as error:
            yield f"{name} {error.cause}"
