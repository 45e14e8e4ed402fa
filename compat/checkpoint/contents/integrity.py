"""The checks on a source that need its bytes."""

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np

from compat.checkpoint.contents.checkpoint import Checkpoint, Origin
from compat.checkpoint.errors import MismatchError
from compat.checkpoint.options import option
from compat.checkpoint.plumbing.progress import progress_bar
from compat.checkpoint.plumbing.threads import in_parallel
from compat.checkpoint.stores import Location
from compat.checkpoint.stores.store import by_store
from compat.checkpoint.tensors.storage import BLOCK_BYTES, SourceFile, Storage, changed_meanwhile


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


def require_listed_md5(origin: Origin, progress: bool, index: int = 0, count: int = 1) -> None:
    """Compare files with the MD5 that a checklist states. Each of `count` processes takes its share of them."""
    files = [SourceFile(path) for path in list(origin.md5)[index::count]]
    with progress_bar("checklist", sum(file.size for file in files), progress and bool(files)) as advance:

        def work(remaining: Iterator[SourceFile]) -> None:
            for file in remaining:
                digest = hashlib.md5(usedforsecurity=False)
                for start in range(0, file.size, BLOCK_BYTES):
                    block = file.read(start, min(BLOCK_BYTES, file.size - start))
                    digest.update(block)
                    advance(len(block))
                if digest.hexdigest() != origin.md5[file.path]:
                    raise MismatchError(
                        "does not have the MD5 that checklist.chk states, so it is damaged or another model's",
                        file=file.path,
                        advice=f"Download it again. If the list is stale, pass {option('checklist')}.",
                    )

        if files:
            in_parallel(work, files)


def require_unchanged(files: Iterable[Location]) -> None:
    """Refuse what was read from the stores of these files, if it has changed. Not every store can tell at each read."""
    for store, paths in by_store(files):
        for path in store.changed_files(paths):
            raise changed_meanwhile(Location(store, path))
