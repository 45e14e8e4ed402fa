"""Notice whether a program calls fairscale or the shims. An import alone is no use of either."""

import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import compat

FAIRSCALE, SHIMS = "fairscale", "compat"

_SHIM_PACKAGES = ("nn", "optim", "internal", "utils", "fair_dev")
_SHIM_FOLDERS = tuple(os.path.join(os.path.dirname(compat.__file__), package, "") for package in _SHIM_PACKAGES)
# A program can call these and still train without the library, as `wrap` outside `enable_wrap` shows.
_HELPERS = ("nn.wrap", "nn.model_parallel.initialize", "nn.model_parallel.utils", "internal", "utils", "fair_dev")


class _TracerSlot(NamedTuple):
    """One of Python's two places for a function that sees every call."""

    get: Callable[[], object]
    set: Callable[[Any], None]
    set_for_new_threads: Callable[[Any], None]


_TRACE = _TracerSlot(sys.gettrace, sys.settrace, threading.settrace)
_PROFILE = _TracerSlot(sys.getprofile, sys.setprofile, threading.setprofile)

DISPLACED = "a debugger, profiler or coverage tool hid which library it calls. Turn that off for the proof"


class Usage:
    """Watches calls, and tells `report(library, name)` of the first use of each library that it was asked to watch.

    It is Python's trace function, since a program may start a profiler at any time. Where a coverage tool or a debugger
    has that place, it is the profile function. It removes itself when no library is left to watch.
    """

    def __init__(self, report: Callable[[str, str], None], *, expected: str | None) -> None:
        """Any call counts against a library that the run should not use. For `expected`, a helper is not enough."""
        self._report, self._expected = report, expected
        self._watched: set[str] = set()
        self._slot = _TRACE

    def watch(self, *libraries: str) -> None:
        """Report the first use of these libraries from now on."""
        if libraries and not self._watched:
            self._slot = _TRACE if _TRACE.get() is None else _PROFILE
            self._slot.set_for_new_threads(self._on_event)
            self._slot.set(self._on_event)
        self._watched.update(libraries)

    @property
    def is_displaced(self) -> bool:
        """Whether something else has taken this one's place, so that a use may have gone unseen."""
        return bool(self._watched) and self._slot.get() != self._on_event

    def stop(self) -> None:
        self._watched.clear()
        if self._slot.get() == self._on_event:
            self._slot.set_for_new_threads(None)
            self._slot.set(None)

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
        """Whether a call of a library's function is a use of it by the program."""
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
