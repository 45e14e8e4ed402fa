"""Where bytes are kept. To add a store, implement `Store`, and let `locate` hand out its locations."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from compat.checkpoint.errors import UnsupportedError
from compat.checkpoint.stores.local import LOCAL
from compat.checkpoint.stores.store import Location

__all__ = ["Location", "Spelling", "StorageOptions", "locate"]

Spelling = str | os.PathLike[str] | Location
StorageOptions = Mapping[str, Any] | None  # for fsspec's driver

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+:)(//|/|:[a-z])")


def locate(spelling: Spelling, storage_options: StorageOptions = None) -> Location:
    """The location that a user means by a path or a URL."""
    if isinstance(spelling, Location):
        return spelling
    text = os.fspath(spelling)
    if _is_url(text):
        advice = "Use a local path, or mount the store and use a path on that mount."
        raise UnsupportedError("is a URL, and no store serves it", file=_without_credentials(text), advice=advice)
    return Location(LOCAL, Path(os.path.expanduser(text)))


def _is_url(text: str) -> bool:
    """`pathlib` turns s3://bucket into s3:/bucket, which is a local path only if there is such a folder."""
    match = _SCHEME.match(text)
    if match is None or "/" not in text:
        return False
    return "://" in text if match[2] != "/" else not os.path.lexists(match[1])


def _without_credentials(url: str) -> str:
    return re.sub(r"(?<=/)[^/]*@|\?.*", "", url)
