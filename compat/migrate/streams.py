"""Standard output and error that may be closed, full, or a pipe that nobody reads."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any


def run_guarded(command: Callable[[], int]) -> int:
    """Run a command to its end whatever happens to its output. A report that a full disk swallowed makes it fail."""
    with open(os.devnull, "w", encoding="utf-8") as nowhere:
        failures: list[OSError] = []
        stdout: Any = _Guard(sys.stdout or nowhere, failures)
        stderr: Any = _Guard(sys.stderr or nowhere, [])
        with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
            try:
                status = command()
            finally:
                stdout.flush()
            lost = [failure for failure in failures if not isinstance(failure, BrokenPipeError)]  # as with `| head`
            if lost:
                outcome = "The command itself succeeded." if status == 0 else ""
                print(f"error: the report cannot be written: {lost[0].strerror}. {outcome}".strip(), file=sys.stderr)
            return status or int(bool(lost))


class _Guard:
    """A stream that notes a failure, and then writes nowhere."""

    def __init__(self, stream: Any, failures: list[OSError]) -> None:
        self._stream, self._failures = stream, failures

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._stream, name)
        return _Guard(value, self._failures) if name == "buffer" else value

    def write(self, data: str | bytes) -> int:
        self._guarded(lambda: self._stream.write(data))
        return len(data)

    def flush(self) -> None:
        self._guarded(self._stream.flush)

    def _guarded(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            self._failures.append(error)
            with open(os.devnull, "wb") as nowhere:  # or Python would complain again when it exits
                os.dup2(nowhere.fileno(), self._stream.fileno())
