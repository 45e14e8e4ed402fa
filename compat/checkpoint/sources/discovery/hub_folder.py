"""A model's folder as Hugging Face publishes it, which may have the same weights in several forms."""

import re

from compat.checkpoint.containers.dcp_folder import METADATA_NAME
from compat.checkpoint.sources.discovery.filenames import FileSet
from compat.checkpoint.stores import Location

_ENTRIES = ("model.safetensors", "model.safetensors.index.json")  # in the order in which transformers looks for them
_OLDER_FORM = re.compile(r"pytorch_model(-[0-9]+-of-[0-9]+)?\.bin")
_METAS_FORM = "original"  # the folder


def opened_in(folder: Location) -> list[Location]:
    """The safetensors file or index that `from_pretrained` opens in a folder, if there is one."""
    entries = [folder / name for name in _ENTRIES if (folder / name).is_file()]
    return entries[:1] if (folder / "config.json").is_file() else []


def chosen(rivals: list[FileSet], folder: Location) -> FileSet | None:
    """What `from_pretrained` opens, if all the others are the forms that are published beside it."""
    entry = opened_in(folder) if folder.is_folder() else []
    for index in (folder / METADATA_NAME, folder / _ENTRIES[1]) if not entry else ():
        if own := [found for found in rivals if found.paths == [index]]:
            return own[0]
    others = [path for found in rivals if found.paths != entry for path in found.paths]
    are_published_forms = all(
        path.is_within(folder / _METAS_FORM) or (path.parent == folder and _OLDER_FORM.fullmatch(path.name))
        for path in others
    )
    return next((found for found in rivals if found.paths == entry), None) if are_published_forms else None
