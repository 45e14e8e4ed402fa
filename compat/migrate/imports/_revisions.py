"""Decide, for every file of a code base, what to change and what to report. Nothing is written here."""

from dataclasses import dataclass, field
from pathlib import Path

from compat.checkpoint.errors import printable
from compat.migrate.imports._exports import is_exporter, modules_asked_for_fairscale, must_keep_name
from compat.migrate.imports._review import ImportFinding, obstacles
from compat.migrate.imports._rewrite import rewrite
from compat.migrate.imports._writing import why_not_writable
from compat.migrate.scan.code_base import ScannedFile, scan
from compat.migrate.scan.files import hiding_module
from compat.migrate.scan.mentions import FAIRSCALE, Mention, MentionKind

_COPY_OF_FAIRSCALE = (
    "This folder is a copy of fairscale itself, and is not rewritten. Delete it when nothing imports it. "
    "compat does not have the changes that you made to it."
)
_BY_HAND = "Change it by hand: the package is compat, and the distribution is fairscale-compat."
_IN_TEXT = (
    "This line names fairscale, and is not rewritten. Install fairscale-compat and import compat instead, or add the "
    "comment `compat: ignore`."
)
_VERSION_CHECK = (
    "fairscale's version may be checked here, and compat has another. Keep the branch that 0.4.13 takes, and remove "
    "the check."
)


@dataclass
class Revision:
    """The change to one file, and what in it needs a person."""

    path: Path
    old: bytes
    new: bytes | None = None
    obstacles: set[ImportFinding] = field(default_factory=set)  # with any of these, the file stays as it is
    remarks: set[ImportFinding] = field(default_factory=set)

    @property
    def findings(self) -> set[ImportFinding]:
        return self.obstacles | self.remarks


def revise(roots: list[Path]) -> list[Revision]:
    """A revision for each file that mentions fairscale or cannot be read."""
    files = [file for file in scan(roots) if not file.data or FAIRSCALE in file.text.lower()]
    exporters: set[str] = set()  # the modules from which other files take the name `fairscale`
    version_exporters: set[str] = set()  # those among them whose takers check the version
    for file in files:
        asked = set(modules_asked_for_fairscale(file.path, file.names)) if file.names else set()
        exporters |= asked
        if any(mention.kind is MentionKind.VERSION for mention in _of_fairscale(file)):
            version_exporters |= asked
    revisions = []
    for file in files:
        revision = _reported(file)
        if file.names is not None:
            _rewrite(file, revision, roots, exporters, version_exporters)
        revisions.append(revision)
    return revisions


def _of_fairscale(file: ScannedFile) -> list[Mention]:
    return [mention for mention in file.mentions if mention.package == FAIRSCALE]


def _reported(file: ScannedFile) -> Revision:
    """A revision with all that the scan alone shows to need a person."""
    revision = Revision(file.path, file.data)
    if file.problem is not None:
        revision.obstacles.add(ImportFinding(*file.problem))
    if file.is_copy_of_fairscale:
        revision.remarks.add(ImportFinding(1, _COPY_OF_FAIRSCALE))
    for line, kind, name in _of_fairscale(file):
        if kind is MentionKind.VERSION:
            revision.obstacles.add(ImportFinding(line, _VERSION_CHECK))
        elif kind is MentionKind.LOOKUP:
            revision.remarks.add(ImportFinding(line, f"{name!r} is imported or looked up by name. {_BY_HAND}"))
        elif kind is MentionKind.TEXT:
            revision.remarks.add(ImportFinding(line, _IN_TEXT))
    return revision


def _rewrite(
    file: ScannedFile, revision: Revision, roots: list[Path], exporters: set[str], version_exporters: set[str]
) -> None:
    """Give a Python file's revision its new bytes, or else the obstacles to that."""
    assert file.source is not None and file.names is not None
    revision.obstacles.update(obstacles(file.names))
    rewritten = rewrite(file.source, file.names, keep_name=must_keep_name(file.path, exporters))
    if rewritten is None:
        revision.obstacles.add(ImportFinding(1, "Its imports cannot be edited in this encoding. Change them by hand."))
        return
    if rewritten.data == file.data:
        return
    pairs = zip(file.data.splitlines(), rewritten.data.splitlines(), strict=False)
    line = next(number for number, (old, new) in enumerate(pairs, 1) if old != new)
    if is_exporter(file.path, version_exporters):
        revision.obstacles.add(ImportFinding(line, "Another file takes fairscale from here, and checks its version."))
    if hider := hiding_module(file.path, file.root, is_script=file.is_script):
        message = f"{printable(hider)} would hide the compat package from this file. Rename it."
        revision.obstacles.add(ImportFinding(line, message))
    if reason := why_not_writable(file.path, roots):
        revision.obstacles.add(ImportFinding(line, reason))
    if not revision.obstacles:
        revision.new = rewritten.data
