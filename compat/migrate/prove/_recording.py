"""fairscale's run as one file. Users commit these files, so every released version of the format must stay readable.

Version 1 is a zip file. Its `recording.json` has the keys of `_Header`. Beside that are each rank's snapshots, from
before the first step and after each, under the names that `snapshot_name` gives. They hold only tensors and plain data.
The command is not kept, since it may hold secrets.
"""

import json
import os
import pickle
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

from compat.migrate.prove._folder import START, RunFolder, Side, snapshot_name
from compat.migrate.prove._verdict import NothingProved
from compat.migrate.terminal import counted

RECORD_AGAIN = "Delete it, and run again with fairscale installed to record anew."

_FORMAT = "compat prove recording"
_VERSION = 1
_HEADER = "recording.json"
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    pickle.UnpicklingError,
    EOFError,
    KeyError,
    TypeError,
    ValueError,
    RuntimeError,
)


class _Header(NamedTuple):
    """The content of a recording's `recording.json`."""

    format: str
    version: int
    world_size: int
    steps: int
    has_ended: bool  # whether the program ended by itself after those steps


def require_writable(path: Path) -> None:
    """Fail now, and not after the runs, if a recording cannot be written."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _draft_of(path).touch()
        _draft_of(path).unlink()
    except OSError as error:
        raise NothingProved(f"{path} cannot be written: {error.strerror}") from None


def write_recording(run: RunFolder, steps: int, path: Path) -> None:
    """Pack the first steps of a run into a file, which appears only when it is whole."""
    header = _Header(_FORMAT, _VERSION, run.world_size, steps, has_ended=steps < run.steps)
    draft = _draft_of(path)
    try:
        with zipfile.ZipFile(draft, "w") as archive:
            archive.writestr(_HEADER, json.dumps(header._asdict()))
            for name in _snapshot_names(run.world_size, steps):
                archive.write(run.path / name, name)
        draft.replace(path)
    except OSError as error:
        raise NothingProved(f"{path} cannot be written: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)


def read_recording(path: Path, folder: Path, wanted_steps: int) -> tuple[RunFolder, int]:
    """Unpack the first steps of a recording into a new folder, and count them."""
    try:
        archive = zipfile.ZipFile(path)
    except OSError as error:
        raise NothingProved(f"{path} cannot be read: {error.strerror}") from None
    except zipfile.BadZipFile:
        raise _not_a_recording(path) from None
    try:
        with archive:
            header = _read_header(archive, path)
            if wanted_steps > header.steps and not header.has_ended:
                raise NothingProved(
                    f"{path} has only {counted(header.steps, 'step')}",
                    f"Pass --steps {header.steps}. Or: {RECORD_AGAIN}",
                )
            steps = min(wanted_steps, header.steps)
            run = RunFolder.create(folder, Side.FAIRSCALE, wanted_steps)
            run.write_note("world size", header.world_size)
            for name in _snapshot_names(header.world_size, steps):
                archive.extract(name, folder)  # which checks the checksum
        for step in range(START, steps):
            run.moment(step)
    except _DAMAGE:
        raise _not_a_recording(path) from None
    return run, steps


def _read_header(archive: zipfile.ZipFile, path: Path) -> _Header:
    fields = json.loads(archive.read(_HEADER))
    if fields["format"] != _FORMAT:
        raise _not_a_recording(path)
    if fields["version"] != _VERSION:
        raise NothingProved(f"{path} is a recording of version {fields['version']!r}", "Upgrade compat to read it.")
    header = _Header(*(fields[name] for name in _Header._fields))
    if header.world_size < 1 or header.steps < 1 or header.world_size * header.steps > len(archive.namelist()):
        raise _not_a_recording(path)
    return header


def _not_a_recording(path: Path) -> NothingProved:
    return NothingProved(
        f"{path} is not a recording of `prove`, or is damaged", "It is left as it is. Name another file to record anew."
    )


def _snapshot_names(world_size: int, steps: int) -> list[str]:
    names = []
    for step in range(START, steps):
        names += [snapshot_name(rank, step) for rank in range(world_size)]
    return names


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}.partial")
