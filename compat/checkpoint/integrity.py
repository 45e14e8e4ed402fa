"""The checks on a source that need its bytes."""

from collections.abc import Iterable, Iterator

import numpy as np

from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.progress import progress_bar
from compat.checkpoint.stores import Location
from compat.checkpoint.stores.store import by_store
from compat.checkpoint.tensors.storage import BLOCK_BYTES, Storage, changed_meanwhile
from compat.checkpoint.threads import in_parallel


def source_storages(checkpoint: Checkpoint, *, unused_too: bool) -> list[Storage]:
    """A bad byte anywhere shows a bad copy, so unused storages count too, unless the user wants only the weights."""
    return list(dict.fromkeys([*checkpoint.storages(), *(checkpoint.origin.storages if unused_too else ())]))


def check_storages(storages: Iterable[Storage], progress: bool = False) -> None:
    """Finish the checksums of whatever has not been read in full, and see that no file has changed."""
    storages = list(storages)
    unchecked = [storage for storage in storages if not storage.checked]
    with progress_bar("checking", sum(storage.nbytes for storage in unchecked), progress) as advance:

        def work(remaining: Iterator[Storage]) -> None:
            buffer = np.empty(BLOCK_BYTES, np.uint8).data
            for storage in remaining:
                storage.check(advance, buffer)

        in_parallel(work, unchecked)
    files = {storage.file for storage in storages}
    require_unchanged(file.path for file in files)
    for file in files:
        file.require_unchanged()


def require_unchanged(files: Iterable[Location]) -> None:
    """Refuse what was read from the stores of these files, if it has changed. Not every store can tell at each read."""
    for store, paths in by_store(files):
        for path in store.changed_files(paths):
            raise changed_meanwhile(Location(store, path))
