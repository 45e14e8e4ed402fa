"""Open each file once, however often its content is interpreted."""

from typing import Any

from compat.checkpoint.containers.any_file import Container, read_file
from compat.checkpoint.containers.repeats import Repeats
from compat.checkpoint.progress import Advance, unobserved
from compat.checkpoint.sources.saved.envelope import Envelope, LayoutCache, open_envelope
from compat.checkpoint.sources.saved.rank_differences import differing_paths
from compat.checkpoint.stores import Location


class OpenedFiles:
    """The envelopes of the files that have been read. `advance` counts them."""

    def __init__(self, advance: Advance = unobserved) -> None:
        self._advance = advance
        self._envelopes: dict[Location, Envelope] = {}
        self._shared: dict[Any, Any] = {}
        self._repeats, self._layouts = Repeats(), LayoutCache()

    def add(self, container: Container) -> None:
        self._envelopes[container.file.path] = open_envelope(container, self._layouts)
        self._advance(1)

    def open(self, path: Location) -> Envelope:
        if path not in self._envelopes or self._envelopes[path].is_slim:
            self.add(read_file(path, self._repeats))
        return self._envelopes[path]

    def open_slim(self, path: Location, first: Envelope) -> Envelope:
        """The envelope of a rank after the first, of which less is kept."""
        if path in self._envelopes:
            return self._envelopes[path]
        envelope = self.open(path)
        envelope.differs_at = differing_paths(first, envelope)
        envelope.slim(self._shared)
        return envelope
