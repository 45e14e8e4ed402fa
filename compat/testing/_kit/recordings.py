"""fairscale's run as one file. Users commit these files, so every released version of the format must stay readable."""

import os
import zipfile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import torch

from compat.testing._snapshots.format import Snapshot

_FORMAT = "compat.testing recording"
_VERSION = 1
RECORD_AGAIN = "Delete it, and run the test with fairscale installed to record it again."


class Recording(NamedTuple):
    """The content of a recording."""

    settings: dict[str, int | bool]  # those that a run must share to be comparable
    ranks: list[list[Snapshot]]  # by rank, and then by moment
    files: dict[str, torch.Tensor]  # the bytes of what fairscale's run saved, by relative path

    def unpack_files(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content.numpy().tobytes())


def pack_files(folder: Path) -> dict[str, torch.Tensor]:
    """The bytes of all files in a folder, as tensors, which `torch.load` reads with its defaults."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): torch.from_numpy(np.fromfile(path, np.uint8)) for path in paths}


def write_recording(recording: Recording, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with open(draft, "wb") as file:
            torch.save({"format": _FORMAT, "version": _VERSION, **recording._asdict()}, file)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_recording(path: Path, settings: dict[str, int | bool]) -> Recording:
    """Open a recording. It raises ValueError if the file is damaged, or was made with other `settings`."""
    try:
        with zipfile.ZipFile(path) as archive:
            is_intact = archive.testzip() is None  # torch.load ignores the checksums
        content = torch.load(path, weights_only=True) if is_intact else None
    except Exception as error:
        raise ValueError(f"{path} is not a recording, or is damaged ({type(error).__name__}).") from error
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise ValueError(f"{path} is not a recording, or is damaged.")
    if content["version"] != _VERSION:
        raise ValueError(f"{path} is a recording of version {content['version']!r}. Upgrade compat to read it.")
    recording = Recording(*(content[field] for field in Recording._fields))
    if any(name.is_absolute() or ".." in name.parts for name in map(PurePosixPath, recording.files)):
        raise ValueError(f"{path} names files outside its own folder. {RECORD_AGAIN}")
    if changed := [f"{key}={value}" for key, value in recording.settings.items() if settings.get(key) != value]:
        raise ValueError(f"{path} was recorded with {', '.join(changed)}, and this test differs. {RECORD_AGAIN}")
    return recording
