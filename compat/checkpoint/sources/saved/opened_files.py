"""Open each file once, however often its content is interpreted."""

from collections.abc import Sequence
from typing import Any

from compat.checkpoint.containers.any_file import Container, read_file, read_json_file
from compat.checkpoint.containers.repeats import Repeats
from compat.checkpoint.plumbing.progress import Advance, unobserved
from compat.checkpoint.sources.saved.envelope import Envelope, LayoutCache, open_envelope
from compat.checkpoint.sources.saved.rank_differences import differing_paths
from compat.checkpoint.stores import Location


class OpenedFiles:
    """The envelopes of the files that have been read. `advance` counts them."""

    def __init__(self, advance: Advance = unobserved, most_kept: int | None = None) -> None:
        self._advance, self._most_kept = advance, most_kept
        self._envelopes: dict[Location, Envelope] = {}
        self._shared: dict[Any, Any] = {}
        self._repeats, self._layouts = Repeats(), LayoutCache()

    def add(self, container: Container) -> None:
        if len(self._envelopes) == self._most_kept:
            del self._envelopes[next(iter(self._envelopes))]
        self._envelopes[container.file.path] = open_envelope(container, self._layouts)
        self._advance(1)

    def open(self, path: Location, members: Sequence[Location] = ()) -> Envelope:
        """`members` are the files behind an index."""
        if path not in self._envelopes or self._envelopes[path].is_slim:
            self.add(read_file(path, self._repeats, members))
        return self._envelopes[path]

    def open_json(self, path: Location) -> Envelope:
        if path not in self._envelopes:
            self.add(read_json_file(path))
        return self._envelopes[path]

    def open_slim(self, path: Location, first: Envelope) -> Envelope:
        """The envelope of a rank after the first, of which less is kept."""
        if path in self._envelopes:
            return self._envelopes[path]
        envelope = self.open(path)
        envelope.differs_at = differing_paths(first, envelope)
        envelope.slim(self._shared)
        return envelope
