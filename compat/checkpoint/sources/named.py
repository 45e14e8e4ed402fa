"""What the user names as a source."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from compat.checkpoint.errors import MissingError
from compat.checkpoint.sources.save import Save
from compat.checkpoint.sources.survey.listing import NAME_A_SOURCE
from compat.checkpoint.stores import Location, Spelling, StorageOptions, locate_all
from compat.checkpoint.stores.store import by_store


class FoundSource(str):
    """A source that `find` gives: the path of a checkpoint's folder or first file, with its `name` and its `save`."""

    name: str  # what `{name}` stands for
    save: Save
    storage_options: StorageOptions

    @classmethod
    def of(cls, name: str, save: Save, storage_options: StorageOptions = None) -> "FoundSource":
        source = cls(save.source)
        source.name, source.save, source.storage_options = name, save, storage_options
        return source


@dataclass(frozen=True)
class Located:
    """A source whose stores are known."""

    paths: list[Location]
    storage_options: StorageOptions = None  # for a base, too
    save: Save | None = None  # where a survey has found it already


Source = Spelling | Iterable[Spelling] | Located


def located(source: Source, storage_options: StorageOptions = None) -> Located:
    """Find the store of each path, URL or glob of a source."""
    if isinstance(source, Located):
        return source
    if isinstance(source, FoundSource):
        for store, _ in by_store([source.save.source, *source.save.paths]):
            store.forget()  # the survey may be long ago
        return Located([source.save.source], storage_options or source.storage_options, source.save)
    spellings = [source] if isinstance(source, str | os.PathLike | Location) else source
    paths = locate_all(spellings, storage_options)
    if not paths:
        raise MissingError("no source was given", advice=NAME_A_SOURCE)
    return Located(paths, storage_options)
