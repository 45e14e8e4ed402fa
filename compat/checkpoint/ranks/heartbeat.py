"""Wait for a slow rank in many short collectives. One long one would run into the group's timeout, and end the job."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_SECONDS = 0.25


class Heartbeat:
    """One exchange of outcomes, in rounds. In each, a rank sends a list with its outcome, or an empty one."""

    def __init__(self, exchange: Callable[[Any], dict[int, Any]], ranks: int) -> None:
        self._exchange, self._ranks = exchange, ranks
        self._outcomes: dict[int, Any] = {}
        self._failure: BaseException | None = None
        self._is_done, self._in_round = threading.Event(), threading.Lock()

    def during(self, work: Callable[[], T]) -> T:
        """Do the work on this thread, where Ctrl-C reaches it, while another takes part in the rounds."""
        try:
            threading.Thread(target=self._beat, daemon=True).start()
            return work()
        finally:
            self._is_done.set()

    def exchange(self, outcome: Any) -> dict[int, Any]:
        """All ranks' outcomes, by rank."""
        with self._in_round:
            if self._failure is not None:
                raise self._failure
            self._round([outcome])
            while len(self._outcomes) < self._ranks:
                self._round([])
        return self._outcomes

    def _beat(self) -> None:
        while self._failure is None and not self._is_done.wait(_SECONDS):
            with self._in_round:
                try:
                    if not self._is_done.is_set():
                        self._round([])
                except BaseException as error:
                    self._failure = error

    def _round(self, news: list[Any]) -> None:
        self._outcomes |= {rank: theirs[0] for rank, theirs in self._exchange(news).items() if theirs}
