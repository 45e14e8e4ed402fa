"""Divide the checks that read values among the ranks."""

import hashlib
from collections.abc import Iterable, Sequence

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.contents.integrity import check_storages
from compat.checkpoint.errors import MismatchError, blaming
from compat.checkpoint.plumbing.threads import in_parallel
from compat.checkpoint.ranks.team import Team, share
from compat.checkpoint.tensors.compare import sample
from compat.checkpoint.tensors.lazy import LazyTensor, Mosaic, Span
from compat.checkpoint.tensors.storage import Storage


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def reads_same_files(checkpoint: Checkpoint, team: Team) -> bool:
    """Whether the ranks can divide the checks. A check of one machine's copy says nothing about another's."""
    if team.size == 1:
        return True

    def identity() -> tuple[str, str, str]:
        origin, weights = checkpoint.origin, checkpoint.weights
        files = [(str(path.resolved()), path.status()) for path in origin.files]
        values = [sample(weights[name]) for name in sorted(weights)[:1]]
        content = [status.size for _, status in files], [storage.crc for storage in origin.storages], values
        versions = [(path, status.version) for path, status in files]
        return files[0][0], digest(content), digest((versions, list(weights), len(checkpoint.findings.checks)))

    identities = team.gather(identity)
    for rank, (path, content, _) in zip(team.global_ranks, identities, strict=True):
        if content != identities[0][1]:
            cause = f"is what rank {rank} reads, and rank {team.global_ranks[0]} reads other content in"
            raise MismatchError(f"{cause} {identities[0][0]}", file=path, advice="Give every rank the same source.")
    return len({versions for _, _, versions in identities}) == 1


def run_share_of_checks(checkpoint: Checkpoint, index: int, count: int) -> list[str]:
    """Run one rank's share of the checks, and return all notices so far."""
    findings = checkpoint.findings
    findings.checks = findings.checks[index::count]
    with blaming(checkpoint.origin.files[0]):
        findings.run_checks()
    return findings.notices


def check_share_of_storages(
    checkpoint: Checkpoint, tensors: Iterable[LazyTensor], others: Sequence[Storage], index: int, count: int
) -> None:
    """Compare the checksums behind `tensors`, and those of `others`. The caller learns of the other ranks' results."""
    if checkpoint.origin.container.is_chunked:  # to list a chunk's storage is to read its header
        chunks = _share_of_chunks(tensors, index, count)
        if checkpoint.origin.files[0].store.is_remote:
            in_parallel(_check_one_by_one, chunks)
        check_storages(_storages(chunks))
        return
    storages = list(dict.fromkeys([*_storages(tensors), *others]))
    check_storages(share(storages, lambda storage: storage.nbytes, index, count))
    for storage in storages:
        storage.checked = True


def check_storages_together(storages: list[Storage], team: Team, progress: bool) -> None:
    """Finish the checksums. A storage that one rank has read in full is done, and the others are divided."""
    if team.size == 1:
        return check_storages(storages, progress)
    done = set().union(*team.gather(lambda: {position for position, storage in enumerate(storages) if storage.checked}))
    left = [storage for position, storage in enumerate(storages) if position not in done]
    for storage in storages:
        storage.checked = True
    for storage in share(left, lambda storage: storage.nbytes, team.index, team.size):
        storage.checked = False
    team.run(lambda: check_storages(storages, progress))


def _share_of_chunks(tensors: Iterable[LazyTensor], index: int, count: int) -> list[LazyTensor]:
    """A rank mostly loads its own rows of each tensor, so it checks those. It then finds them in its cache."""
    our_chunks, from_small_tensors = [], []
    for chunks in map(_chunks, dict.fromkeys(tensors)):
        if len(chunks) < count:
            from_small_tensors += chunks
        else:
            our_chunks += chunks[len(chunks) * index // count : len(chunks) * (index + 1) // count]
    return our_chunks + share(from_small_tensors, lambda chunk: chunk.nbytes, index, count)


def _check_one_by_one(chunks: Iterable[LazyTensor]) -> None:
    """A header then comes with its neighbours' data, and not in a request of its own."""
    for storage in (storage for chunk in chunks for storage in chunk.storages()):
        storage.check()


def _chunks(tensor: LazyTensor) -> list[LazyTensor]:
    base = tensor
    while isinstance(base, Span):
        base = base.base
    return [tile for _, tile in base.tiles] if isinstance(base, Mosaic) else [tensor]


def _storages(tensors: Iterable[LazyTensor]) -> list[Storage]:
    return list(dict.fromkeys(storage for tensor in tensors for storage in tensor.storages()))
