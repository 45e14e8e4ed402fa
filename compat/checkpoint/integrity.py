"""The checks on a source that need its bytes."""

from collections.abc import Iterable, Iterator

from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.progress import progress_bar
from compat.checkpoint.tensors.storage import Storage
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
            for storage in remaining:
                storage.check(advance)

        in_parallel(work, unchecked)
    for file in {storage.file for storage in storages}:
        file.require_unchanged()
