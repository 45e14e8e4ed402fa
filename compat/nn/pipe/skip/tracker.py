"""Where stashed tensors wait to be popped."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from compat._imports import mirror_fairscale
from compat.nn.pipe.skip.namespace import Namespace

SkipName = tuple[Namespace | None, str]
Skips = dict[SkipName, torch.Tensor | None]


class SkipTracker:
    """The tensors that were stashed and are not popped yet. A thread has one, and so has each micro-batch in a Pipe."""

    def __init__(self, tensors: Skips | None = None) -> None:
        self.tensors: Skips = {} if tensors is None else tensors


class _InUse(threading.local):
    """Each thread's current tracker."""

    def __init__(self) -> None:
        self.tracker = SkipTracker()


_in_use = _InUse()


def current_skip_tracker() -> SkipTracker:
    """The tracker that this thread's layers stash to and pop from."""
    return _in_use.tracker


@contextlib.contextmanager
def use_skip_tracker(skip_tracker: SkipTracker) -> Iterator[None]:
    """A context in which this thread's layers use that tracker."""
    outer, _in_use.tracker = _in_use.tracker, skip_tracker
    try:
        yield
    finally:
        _in_use.tracker = outer


mirror_fairscale(__name__)
