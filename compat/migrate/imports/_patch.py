"""The changes as a patch, and the command that applies it."""

import difflib
import io
import os
import re
from pathlib import Path

from compat.migrate.imports._revisions import Revision

_NEEDS_QUOTES = re.compile(rb'[\x00-\x1f\x7f"\\]|\xc2[\x80-\x9f]')  # control codes, also those of UTF-8


def patch_of(changed: list[Revision]) -> tuple[bytes, str]:
    """A patch, and the command that applies it when it is saved as FILE. Neither git nor patch follows links."""
    here, paths = Path.cwd(), [file.path.resolve() for file in changed]
    command = "git -C / apply < FILE"
    if all(path.is_relative_to(here) for path in paths) and not any(file.path.is_absolute() for file in changed):
        paths, command = [path.relative_to(here) for path in paths], "git apply -p0 FILE"
    return b"".join(_diff(path, file) for path, file in zip(paths, changed, strict=True)), command


def _diff(path: Path, file: Revision) -> bytes:
    name, old, new = _name(path), list(io.BytesIO(file.old)), list(io.BytesIO(file.new or b""))
    lines = difflib.diff_bytes(difflib.unified_diff, old, new, name, name)
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def _in_octal(match: re.Match[bytes]) -> bytes:
    return b"".join(b"\\%03o" % byte for byte in match[0])


def _name(path: Path) -> bytes:
    """A file's name as git and patch read it."""
    name = os.fsencode(path)
    if _NEEDS_QUOTES.search(name):
        return b'"%s"' % _NEEDS_QUOTES.sub(_in_octal, name)
    return name + b"\t" if b" " in name else name  # patch ends a name at a space otherwise
