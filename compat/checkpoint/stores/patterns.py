"""Globs, for stores that can only list a folder."""

import fnmatch
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from compat.checkpoint.stores.store import Location, Store

WILDCARD = re.compile(r"[*?[]")


def matches(store: Store, pattern: PurePath) -> Iterator[PurePath]:
    """As in a shell, a wildcard does not match a leading dot."""
    fixed = next(path for path in (pattern, *pattern.parents) if not WILDCARD.search(str(path)))
    return (match.path for match in _below(Location(store, fixed), pattern.relative_to(fixed).parts))


def _below(place: Location, parts: Sequence[str]) -> Iterator[Location]:
    if not parts:
        yield place
        return
    first, *rest = parts
    try:
        names = place.names() if place.is_folder() else []
    except OSError:
        return
    if first == "**":
        yield from _below(place, rest)
    for name in names:
        if fnmatch.fnmatchcase(name, first) and (first.startswith(".") or not name.startswith(".")):
            yield from _below(place / name, parts if first == "**" else rest)
