"""Decide, for every file of a code base, what to change and what to report. Nothing is written here."""

from dataclasses import dataclass, field
from pathlib import Path

from compat.checkpoint.errors import printable
from compat.migrate.imports._exports import modules_asked_for_fairscale, must_keep_name
from compat.migrate.imports._files import find_files, hiding_module, is_copy_of_fairscale, is_python, why_not_writable
from compat.migrate.imports._lookups import dynamic_imports, installs_in_calls
from compat.migrate.imports._names import Names
from compat.migrate.imports._requirements import requirements_in_setup
from compat.migrate.imports._review import obstacles
from compat.migrate.imports._rewrite import rewrite
from compat.migrate.imports._source import Finding, Source
from compat.migrate.imports._texts import findings_in_text, is_searched_as_text

_COPY_OF_FAIRSCALE = (
    "This folder is a copy of fairscale itself, and is not rewritten. Delete it when nothing imports it. "
    "compat does not have the changes that you made to it."
)


@dataclass
class Revision:
    """The change to one file, and what in it needs a person."""

    path: Path
    root: Path  # the argument that led to it
    old: bytes = b""
    new: bytes | None = None
    obstacles: set[Finding] = field(default_factory=set)  # with any of these, the file stays as it is
    remarks: set[Finding] = field(default_factory=set)

    @property
    def findings(self) -> set[Finding]:
        return self.obstacles | self.remarks


def revise(roots: list[Path]) -> list[Revision]:
    """A revision for each file that mentions fairscale or cannot be read."""
    files = _read(roots)
    parsed = [(file, source, Names(source.tree)) for file in files if (source := _parse(file))]
    asked = {module for file, _, names in parsed for module in modules_asked_for_fairscale(file.path, names)}
    for file, source, names in parsed:
        _revise_python(file, source, names, roots, keep_name=must_keep_name(file.path, asked))
    for file in files:
        if file.old and _is_text(file.path):
            file.remarks.update(findings_in_text(file.path, file.old))
    return files


def _is_text(path: Path) -> bool:
    return is_searched_as_text(path) and not is_python(path)


def _read(roots: list[Path]) -> list[Revision]:
    files: list[Revision] = []
    seen = set()

    def report(error: OSError) -> None:
        path = Path(error.filename)
        files.append(Revision(path, path, obstacles={Finding(1, f"It cannot be read: {error.strerror}.")}))

    found = [(path, root) for root in roots for path in find_files(root, report)]
    for path, root in sorted(found, key=lambda pair: pair[0].is_symlink()):  # a file goes by its own name
        try:
            if path.name == "__init__.py" and is_copy_of_fairscale(path.parent):
                files.append(Revision(path, root, remarks={Finding(1, _COPY_OF_FAIRSCALE)}))
            elif (target := path.resolve()) not in seen:
                seen.add(target)
                data = path.read_bytes()
                if b"fairscale" in data.replace(b"\0", b"").lower():  # UTF-16 has zeros between the letters
                    files.append(Revision(path, root, data))
        except OSError as error:
            error.filename = path
            report(error)
    return files


def _parse(file: Revision) -> Source | None:
    if file.obstacles or _is_text(file.path):
        return None
    try:
        return Source(file.old)
    except SyntaxError as error:
        cause = f"It mentions fairscale and does not parse: {printable(error.msg.rstrip('.'))}."
        file.obstacles.add(Finding(error.lineno or 1, f"{cause} Fix it, or run this with the Python that it is for."))
        return None


def _revise_python(file: Revision, source: Source, names: Names, roots: list[Path], *, keep_name: bool) -> None:
    file.remarks.update(dynamic_imports(names), installs_in_calls(names))
    if file.path.name == "setup.py":
        file.remarks.update(requirements_in_setup(names))
    file.obstacles.update(obstacles(names))
    rewritten = rewrite(source, names, keep_name=keep_name)
    if rewritten is None:
        file.obstacles.add(Finding(1, "Its imports cannot be edited in this encoding. Change them by hand."))
    elif rewritten.data != file.old:
        pairs = zip(file.old.splitlines(), rewritten.data.splitlines(), strict=False)
        line = next(number for number, (old, new) in enumerate(pairs, 1) if old != new)
        is_script = file.old.startswith(b"#!") or any(getattr(node, "value", "") == "__main__" for node in names.nodes)
        if hider := hiding_module(file.path, file.root, is_script=is_script):
            file.obstacles.add(
                Finding(line, f"{printable(hider)} would hide the compat package from this file. Rename it.")
            )
        if reason := why_not_writable(file.path, roots):
            file.obstacles.add(Finding(line, reason))
        if not file.obstacles:
            file.new = rewritten.data
