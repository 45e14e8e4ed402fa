"""The name of each save of a run, for `{name}`. It comes from the save's own path, so later saves do not change it."""

import hashlib
import re
from collections import Counter

from compat.checkpoint.containers import dcp_folder
from compat.checkpoint.policy import assumptions
from compat.checkpoint.sources.survey import filenames
from compat.checkpoint.sources.survey.file_sets import FileSet
from compat.checkpoint.sources.survey.filenames import Role
from compat.checkpoint.stores import Location

_LONGEST = 120  # bytes; file systems allow 255, and a suffix and a stage's name are added
_DEVICES = re.compile(r"(con|prn|aux|nul|com[0-9]|lpt[0-9])(\..*)?", re.IGNORECASE)  # on Windows
_SUFFIXES = re.compile(rf"({assumptions.CHECKPOINT_SUFFIX.pattern}|\.(bin|tar)$)", re.IGNORECASE)
_ARCHIVE = ".tar"
_EDGES = "-_. "


def below(root: Location | None, path: Location) -> str:
    """A path from the run's root. Without a root, as for sources in several stores, it is the whole path."""
    if root is None or not path.absolute().is_within(root):
        return str(path.absolute())
    return path.absolute().path.relative_to(root.path).as_posix()


def names_of(sets: list[FileSet], root: Location | None) -> list[str]:
    """Distinct names, also where letter case does not count. Those that would not be get a hash of their path."""
    plain = [_safe(_plain_name(file_set, root)) for file_set in sets]
    counts = Counter(name.casefold() for name in plain)
    names = []
    for file_set, name in zip(sets, plain, strict=True):
        if counts[name.casefold()] > 1 or len(name.encode()) > _LONGEST or _DEVICES.fullmatch(name):
            digest = hashlib.sha256(below(root, file_set.paths[0]).encode(errors="backslashreplace")).hexdigest()
            name = f"{name.encode()[:_LONGEST].decode(errors='ignore').replace('.', '_')}-{digest[:12]}"
        names.append(name)
    return names


def _safe(name: str) -> str:
    """One word for any shell, file system and URL, which no search passes over as hidden."""
    return re.sub(r"[^\w.-]+|\.\.+", "_", name).strip(_EDGES) or "checkpoint"


def _plain_name(file_set: FileSet, root: Location | None) -> str:
    """The folders and the stem, without a stem that only says what any checkpoint's file holds."""
    *folders, stem = _without_ranks(file_set, below(root, file_set.paths[0])).split("/")
    folders = [folder.strip(_EDGES) for folder in _without_archives(folders) if folder.strip(_EDGES)]
    stem = "" if dcp_folder.is_index(file_set.paths[0].name) else stem
    while match := _SUFFIXES.search(stem):
        stem = stem[: match.start()]
    stem = stem.strip(_EDGES)
    if folders and all(_is_general(word) for word in re.split("[-_. ]+", stem.casefold())):
        stem = ""
    return "-".join(filter(None, [*folders, stem])) or (root.name.removesuffix(_ARCHIVE) if root else "")


def _without_archives(folders: list[str]) -> list[str]:
    """step_1.tar/step_1 is named as step_1 was before it was packed."""
    inner = [*folders[1:], None]
    return [
        folder.removesuffix(_ARCHIVE)
        for folder, after in zip(folders, inner, strict=False)
        if folder != f"{after}{_ARCHIVE}"
    ]


def _is_general(word: str) -> bool:
    return not word or bool(assumptions.ROLE_WORD.fullmatch(word) or assumptions.PLAIN_LABEL.fullmatch(word))


def _without_ranks(file_set: FileSet, path: str) -> str:
    """The end of the first file's path, less the numbers that tell the set's files apart, and their labels."""
    name, segments = file_set.names[0], re.split("([0-9]+)", path)
    skipped = len(name.numbers) - len(segments) // 2
    dropped = {
        file_set.rank_at,
        file_set.part_at,
        file_set.piece_at,
        *filenames.varying(file_set.names),
        *name.plainly_labelled,
    }
    dropped |= {at for at in range(name.in_folders, len(name.roles)) if name.roles[at] is Role.TOTAL}
    for position in range(max(skipped, 0), len(name.numbers)):
        if position in dropped:
            at = 2 * (position - skipped)
            segments[at] = filenames.without_label(segments[at], name.roles[position]).rstrip(_EDGES)
            segments[at + 1] = ""
    return "".join(segments)


def step_in(name: str) -> int | None:
    """The step that a save's name spells. A labelled number goes before a bare one."""
    matches = list(assumptions.STEP_IN_NAME.finditer(name))
    labelled = [match[1] for match in matches if match[1]]
    bare = [match[2] for match in matches if match[2]]
    return int((labelled or bare)[-1]) if matches else None
