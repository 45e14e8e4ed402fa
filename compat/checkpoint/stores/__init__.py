"""Where bytes are kept: local disks, tar archives, and whatever fsspec reaches.

Reading starts at `store`, whose `Location` is a path in a `Store`. `local`, `tar` and `remote` are the three stores.
Writing starts at `stage`: an output is built in a hidden place, and `commit` puts it at its destination.
To add a store, implement `Store`, and let `locate_all` below hand out its locations.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from compat.checkpoint.stores import urls
from compat.checkpoint.stores.local import LOCAL
from compat.checkpoint.stores.local_stage import LocalStage
from compat.checkpoint.stores.stage import Claim, Stage
from compat.checkpoint.stores.store import Location
from compat.checkpoint.stores.tar import through_archive

__all__ = ["Location", "Spelling", "StorageOptions", "locate", "locate_all", "stage_for"]

Spelling = str | os.PathLike[str] | Location
StorageOptions = Mapping[str, Any] | None  # for fsspec's driver

_TAR_SCHEME = "tar://"
_LOCAL_SCHEMES = ("file://", "local://")


def locate(spelling: Spelling, storage_options: StorageOptions = None) -> Location:
    """The location that a user means by a path or a URL."""
    return locate_all([spelling], storage_options)[0]


def locate_all(spellings: Iterable[Spelling], storage_options: StorageOptions = None) -> list[Location]:
    """URLs of one store share what is known of it. A later call asks the store afresh."""
    stores: dict[object, Any] = {}
    return [
        given if isinstance(given, Location) else _locate(os.fspath(given), storage_options, stores)
        for given in spellings
    ]


def _locate(text: str, options: StorageOptions, stores: dict[object, Any]) -> Location:
    url = urls.as_url(text)
    if url is None:
        return Location(LOCAL, Path(os.path.expanduser(text)))
    if url.startswith(_LOCAL_SCHEMES):
        return Location(LOCAL, Path(_local_path(url if url == text else text)))
    if url.startswith(_TAR_SCHEME) and "::" in url:
        member, _, outer = url.removeprefix(_TAR_SCHEME).partition("::")
        archive = _locate(outer, (options or {}).get(outer.partition(":")[0], options), stores)
        if archive.is_file() and (inside := through_archive(archive)).is_folder():  # a compressed one is left to fsspec
            return inside / member.lstrip("/")
    # A local path needs neither fsspec nor the time that its import takes.
    from compat.checkpoint.stores.driver import Driver
    from compat.checkpoint.stores.remote import RemoteStore

    driver = Driver(url, options or {})
    store = stores.setdefault(driver.session, RemoteStore(driver))
    store.named.add(driver.path)
    return Location(store, driver.path)


def _local_path(url: str) -> str:
    from fsspec.implementations.local import LocalFileSystem

    return LocalFileSystem._strip_protocol(url)


def stage_for(claim: Claim) -> Stage:
    """The stage for one output. The destination is a location that `locate` gave."""
    store = claim.destination.store
    if not store.is_remote:
        return LocalStage(claim)
    from compat.checkpoint.stores.remote import RemoteStore
    from compat.checkpoint.stores.remote_stage import RemoteStage

    assert isinstance(store, RemoteStore)
    return RemoteStage(claim, store.driver)
