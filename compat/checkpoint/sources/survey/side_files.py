"""The files that describe a model, around its weights: the config, the tokenizer and Meta's checklist."""

import re

from compat.checkpoint.errors import CheckpointError, DamagedError, MismatchError, MissingError
from compat.checkpoint.models import config_files
from compat.checkpoint.options import option
from compat.checkpoint.policy import assumptions
from compat.checkpoint.sources.save import Checklist
from compat.checkpoint.sources.survey import filenames
from compat.checkpoint.sources.survey.file_sets import FileSet
from compat.checkpoint.sources.survey.listing import Folders
from compat.checkpoint.sources.survey.trainer_folders import TrainerFolder
from compat.checkpoint.stores import Location

CHECKLIST = "checklist.chk"
_HOLDS_TENSORS = re.compile(rf"{assumptions.CHECKPOINT_SUFFIX.pattern}|\.distcp$")
_LINE = re.compile(r"(?P<md5>[0-9a-fA-F]{32})\s+\*?(\./)?(?P<name>.+)")  # as md5sum prints it


class SideFiles:
    """Finds the side files of each save. The saves of one folder share the result."""

    def __init__(self, folders: Folders) -> None:
        self._folders = folders
        self._by_folders: dict[tuple[Location, ...], dict[str, Location]] = {}

    def of(self, weights: FileSet, trainer_folder: TrainerFolder | None) -> dict[str, Location]:
        """The side files of a save, by their names.

        Where two folders have one name, the nearer to the weights counts.
        """
        folder = weights.paths[0].parent
        places = [folder]
        if filenames.is_folder_of_one_rank(folder):
            places.append(folder.absolute().parent)
        if trainer_folder is not None:
            places.append(trainer_folder.folder)
            if trainer_folder.arrangement.side_folder is not None and self._folders.has(
                trainer_folder.folder / trainer_folder.arrangement.side_folder
            ):
                places.append(trainer_folder.folder / trainer_folder.arrangement.side_folder)
        if (key := tuple(dict.fromkeys(places))) not in self._by_folders:
            self._by_folders[key] = self._in_folders(key, is_metas=weights.is_named_as_parts)
        return self._by_folders[key]

    def in_folder(self, folder: Location) -> dict[str, Location]:
        """The visible files of one folder that hold no tensors."""
        names = self._folders.names(folder)
        if names is None:
            names = [name for name in (*config_files.USUAL_NAMES, CHECKLIST) if (folder / name).exists()]
        visible = (name for name in names if not name.startswith(assumptions.HIDDEN))
        return {name: folder / name for name in visible if not _HOLDS_TENSORS.search(name)}

    def _in_folders(self, places: tuple[Location, ...], is_metas: bool) -> dict[str, Location]:
        files: dict[str, Location] = {}
        for folder in reversed(places):
            files |= self.in_folder(folder)
        if config_files.SENTENCEPIECE not in files:
            if "original" in (self._folders.names(places[0]) or ()):
                files |= _if_there(config_files.TOKENIZER_OF_ORIGINAL, places[0] / "original")
            if is_metas or config_files.PARAMS in files:
                files |= _if_there(config_files.TOKENIZER_ABOVE, places[0].absolute().parent)
        return files


def _if_there(role: str, folder: Location) -> dict[str, Location]:
    path = folder / config_files.SENTENCEPIECE
    return {role: path} if path.is_file() else {}


def checklist_of(weights: FileSet, side_files: dict[str, Location]) -> Checklist:
    """What Meta's checklist says about the weights.

    A fault of the list is only recorded here, since the user may pass the list over.
    """
    try:
        return _compared(weights, side_files[CHECKLIST]) if CHECKLIST in side_files else Checklist()
    except CheckpointError as error:
        return Checklist(refusal=error)


def _compared(weights: FileSet, checklist: Location) -> Checklist:
    """Compare the listed parts with the files of the weights.

    Only the lines for files that are named like the weights count. So an edited params.json is no fault, and another
    checkpoint in the folder has nothing to do with the list.
    """
    template = weights.names[0].template
    listed = {}
    for path, md5 in _lines(checklist).items():
        if filenames.parse_name(path).template == template:
            listed[path.absolute()] = md5
    if not listed or (weights.part_at is None and weights.paths[0].absolute() not in listed):
        return Checklist()
    checksums = {}
    for path in weights.paths:
        if path.absolute() not in listed:
            advice = f"If it is of another model, move it away. If the list is stale, pass {option('checklist')}."
            raise MismatchError(f"is not among the parts that {checklist} lists", file=path, advice=advice)
        checksums[path] = listed.pop(path.absolute())
    advice = f"Download it again. If the list is stale, pass {option('checklist')}."
    absent = [] if weights.part_at is None else listed
    cause = f"is missing, and {checklist} lists it"
    return Checklist(checksums, tuple(MissingError(cause, file=path, advice=advice) for path in absent))


def _lines(checklist: Location) -> dict[Location, str]:
    lines = config_files.read_bytes(checklist).decode("utf-8-sig", "replace").splitlines()
    listed = {}
    for number, line in enumerate(lines, 1):
        if match := _LINE.fullmatch(line.strip()):
            listed[checklist.parent / match["name"]] = match["md5"].lower()
        elif line.strip():
            advice = f"Download it again, or pass {option('checklist')}."
            raise DamagedError(f"has no MD5 and file name in line {number}", file=checklist, advice=advice)
    return listed
