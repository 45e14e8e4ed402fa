"""Notice whether a program calls fairscale or the shims. An import alone is no use of either."""

import os
import sys
import threading
from collections.abc import Callable
from types import FrameType

import compat

FAIRSCALE, SHIMS = "fairscale", "compat"

_SHIM_FOLDERS = tuple(
    os.path.join(os.path.dirname(compat.__file__), folder, "")
    for folder in ("nn", "optim", "internal", "utils", "fair_dev")
)
# A program can call these and still train without the library, as `wrap` outside `enable_wrap` shows.
_HELPERS = ("nn.wrap", "nn.model_parallel.initialize", "nn.model_parallel.utils", "internal", "utils", "fair_dev")


class Usage:
    """Watches calls, and tells `report(library, name)` of the first use of each library that it was asked to watch.

    It is Python's profile function, and removes itself when no library is left to watch.
    """

    def __init__(self, report: Callable[[str, str], None], *, expected: str | None) -> None:
        """Any call counts against a library that the run should not use. For `expected`, a helper is not enough."""
        self._report, self._expected = report, expected
        self._watched: set[str] = set()

    def watch(self, *libraries: str) -> None:
        self._watched.update(libraries)
        threading.setprofile(self._on_event)
        sys.setprofile(self._on_event)

    def stop(self) -> None:
        self._watched.clear()
        threading.setprofile(None)
        sys.setprofile(None)

    def _on_event(self, frame: FrameType, event: str, _: object) -> None:
        if event != "call":
            return
        library = _library_of(frame)
        if library in self._watched and self._counts(frame, library):
            self._watched.discard(library)
            self._report(library, _name_of(frame, library))
        if not self._watched:
            self.stop()

    def _counts(self, frame: FrameType, library: str) -> bool:
        module = frame.f_globals["__name__"].partition(".")[2]
        if library == self._expected and module.startswith(_HELPERS):
            return False
        # A program enters by a public module. A private one may have a global hook that an earlier test left.
        return "._" not in module and not _is_being_imported(frame)


def _library_of(frame: FrameType) -> str | None:
    if frame.f_code.co_filename.startswith(_SHIM_FOLDERS):  # by file, since a user's package may be called compat
        return SHIMS
    return FAIRSCALE if str(frame.f_globals.get("__name__")).startswith("fairscale.") else None


def _is_being_imported(frame: FrameType | None) -> bool:
    while frame is not None:
        if frame.f_code.co_name == "<module>" and _library_of(frame):
            return True
        frame = frame.f_back
    return False


def _name_of(frame: FrameType, library: str) -> str:
    """The name of the library's function that runs in a frame, or of the class whose method it is."""
    for base in type(frame.f_locals.get("self")).__mro__:
        if base.__module__.startswith(f"{library}."):
            return base.__name__
    name = frame.f_code.co_name
    return frame.f_globals["__name__"].partition(".")[2] if name in ("forward", "__call__") else name
