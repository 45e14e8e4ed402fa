"""Tell `prove` how this process ends, since a pipe or a launcher may hide its exit status.

The note is `<pid>.ending`: JSON with the cause of the failure, or null. A process that is killed leaves none.
"""

import atexit
import builtins
import contextlib
import functools
import json
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

_LONGEST_CAUSE = 300


class Ending:
    """Listens to the ways out of a Python process, from now on."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._failure: str | None = None  # behind the latest call of `exit`

    def install(self) -> None:
        for owner, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
            setattr(owner, name, _preceded(getattr(owner, name), self._on_exit))
        os._exit = _preceded(os._exit, self._on_immediate_exit)  # the way out of a forked process
        atexit.register(self._on_shutdown)

    def write(self, failure: str | None) -> None:
        draft = self._folder / f"{os.getpid()}.draft"
        with contextlib.suppress(OSError):  # without the note, a rank counts as killed
            draft.write_text(json.dumps(failure))
            draft.replace(draft.with_suffix(".ending"))

    def _on_exit(self, code: object = None) -> None:
        if threading.current_thread() is threading.main_thread():
            self._failure = self._failure_behind(code)

    def _on_immediate_exit(self, status: int) -> None:
        self.write(self._failure_behind(status))

    def _on_shutdown(self) -> None:
        uncaught = getattr(sys, "last_value", None)
        self.write(self._failure if uncaught is None else _described(uncaught))

    def _failure_behind(self, status: object) -> str | None:
        """The cause of an exit status. torch's ranks, for one, catch their exception and call `exit`."""
        if status in (None, 0):
            return None
        if isinstance(caught := sys.exc_info()[1], Exception):
            return _described(caught)
        return self._failure or f"exit status {status if isinstance(status, int) else 1}"


def _described(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_CAUSE]


def _preceded(function: Callable[..., Any], listener: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(function)
    def listening(*args: Any, **kwargs: Any) -> Any:
        listener(*args, **kwargs)
        return function(*args, **kwargs)

    return listening
