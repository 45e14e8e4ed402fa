"""Refusals. Each names the file, the cause and the next step."""

import copy
import errno
import os
import platform
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from compat import __version__

_LONGEST_LINE = 600
_TRACEBACK_VARIABLE = "COMPAT_TRACEBACK"


def printable(text: object) -> str:
    """Names come from untrusted files, and must not put control codes on a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def listing(items: Iterable[object], most: int | None = 4) -> str:
    """An enumeration for a message. A report, which has to account for everything, passes None as `most`."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most} more" if most is not None and len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def abridged(text: str) -> str:
    """A line of a report, cut in the middle to a length that a person reads."""
    if len(text) <= _LONGEST_LINE:
        return text
    return f"{text[: _LONGEST_LINE * 2 // 3]} [...] {text[-_LONGEST_LINE // 3 :]}"


def _spelled(file: object) -> str:
    return os.fspath(file) if isinstance(file, os.PathLike) else str(file)


class CheckpointError(Exception):
    """A checkpoint cannot be read, converted or written correctly."""

    default_advice = ""

    def __init__(
        self,
        cause: str,
        *,
        file: object = None,
        advice: str | None = None,
        details: Iterable[str] = (),
        most_shown: int | None = None,
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.file = None if file is None else _spelled(file)
        self.advice = self.default_advice if advice is None else advice
        self.details = list(details)
        self._most_shown = most_shown  # of the details, in the message

    def again(self) -> "CheckpointError":
        """The same refusal for another caller, who may reword it."""
        return copy.copy(self)

    def __str__(self) -> str:
        lines = [f"{self.file}: {self.cause}" if self.file else self.cause]
        shown = self.details[: self._most_shown]
        lines += [f"  {detail}" for detail in shown]
        if len(shown) < len(self.details):
            lines.append(f"  and {len(self.details) - len(shown)} more")
        lines += [self.advice] if self.advice else []
        return "\n".join(printable(line) for line in lines)


class MissingError(CheckpointError):
    """A file, a rank or a key is not there."""


class DamagedError(CheckpointError):
    """A file is truncated, corrupt or malformed."""

    default_advice = "Copy or download the file again."


class MismatchError(CheckpointError):
    """Things that must agree do not: two ranks, the files and the model, or a source and its output."""


class AmbiguousError(CheckpointError):
    """The files allow more than one reading, and the user has to choose."""


class UnsupportedError(CheckpointError):
    """The content is sound, but is another system's, is past a limit, or does not fit the output format."""


class DestinationError(CheckpointError):
    """The output cannot be written."""


class InternalError(CheckpointError):
    """compat itself failed. The files may be sound."""

    default_advice = (
        f"This is a fault in compat {__version__} on Python {platform.python_version()}, and no sign of a damaged "
        "file. Please report it in the project's issues, with this message, the command, a listing of the source's "
        f"folder, and the traceback that you get with {_TRACEBACK_VARIABLE}=1 in the environment."
    )


def internal_error(crash: Exception) -> InternalError:
    """The traceback goes into the details, where it also reaches `--json`, the report of `--all` and other ranks."""
    lines = "".join(traceback.format_exception(crash)).splitlines() if os.environ.get(_TRACEBACK_VARIABLE) else []
    return InternalError(f"compat failed on this source ({type(crash).__name__}: {str(crash)[:100]})", details=lines)


@contextmanager
def owning_up() -> Iterator[None]:
    """Report a crash of our own code as one. Every fault of a file should have a refusal of its own."""
    try:
        yield
    except (CheckpointError, ImportError, MemoryError, OSError):
        raise  # these come from the files or the machine
    except Exception as error:
        raise internal_error(error) from error


@contextmanager
def blaming(file: object) -> Iterator[None]:
    """Name the file in refusals from code that does not know it."""
    try:
        yield
    except CheckpointError as error:
        error.file = error.file or _spelled(file)
        raise


_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def writing_to(destination: object) -> Iterator[None]:
    """Turn the system's errors into refusals that name the destination."""
    try:
        with blaming(destination):
            yield
    except OSError as error:
        if error.errno in _NO_ROOM:
            cause = f"cannot be written, because the disk is full or allows no more space ({error.strerror})"
            raise DestinationError(cause, file=destination, advice="Free some space, or choose another disk.") from None
        advice = "Check the path and its permissions, or choose another."
        raise DestinationError(f"cannot be written: {error.strerror}", file=destination, advice=advice) from None
