"""Divide the checks that read values among the ranks."""

import hashlib
import os
from collections.abc import Iterable, Sequence

from compat.checkpoint.containers.objects import tensors_in
from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.errors import MismatchError, blaming
from compat.checkpoint.integrity import check_storages
from compat.checkpoint.ranks.team import Team, share
from compat.checkpoint.tensors.compare import sample
from compat.checkpoint.tensors.lazy import LazyTensor, Mosaic
from compat.checkpoint.tensors.storage import Storage


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def reads_same_files(checkpoint: Checkpoint, team: Team) -> bool:
    """False for copies, as on each machine's own disk. A check of one copy says nothing about another."""

    def identity() -> tuple[str, str, str]:
        origin, weights = checkpoint.origin, checkpoint.weights
        files = [(os.path.realpath(path), os.stat(path)) for path in origin.files]
        values = [sample(weights[name]) for name in sorted(weights)[:1]] if team.size > 1 else []
        content = [status.st_size for _, status in files], [storage.crc for storage in origin.storages], values
        versions = [(path, status.st_mtime_ns) for path, status in files]
        return files[0][0], digest(content), digest((versions, list(weights), len(checkpoint.findings.checks)))

    identities = team.gather(identity)
    for rank, (path, content, _) in zip(team.global_ranks, identities, strict=True):
        if content != identities[0][1]:
            cause = f"is what rank {rank} reads, and rank {team.global_ranks[0]} reads other content in"
            raise MismatchError(f"{cause} {identities[0][0]}", file=path, advice="Give every rank the same source.")
    return len({versions for _, _, versions in identities}) == 1


def run_share_of_checks(checkpoint: Checkpoint, index: int, count: int) -> list[str]:
    """Returns the notices, among them those of these checks."""
    findings = checkpoint.findings
    findings.checks = findings.checks[index::count]
    with blaming(checkpoint.origin.files[0]):
        findings.run_checks()
    return findings.notices


def check_share_of_storages(
    checkpoint: Checkpoint, tensors: Iterable[LazyTensor], others: Sequence[Storage], index: int, count: int
) -> None:
    """Compare the checksums behind `tensors`, and those of `others`. The caller learns of the other ranks' results."""
    if checkpoint.origin.format == "dcp":  # to list a chunk's storage is to read its header, so the chunks are divided
        chunks = [chunk for tensor in dict.fromkeys(tensors) for chunk in _chunks(tensor)]
        check_storages(_storages(share(chunks, lambda chunk: chunk.nbytes, index, count)))
        return
    storages = list(dict.fromkeys([*_storages(tensors), *others]))
    check_storages(share(storages, lambda storage: storage.nbytes, index, count))
    for storage in storages:
        storage.checked = True


def content_of(checkpoint: Checkpoint) -> list[LazyTensor]:
    held: list[object] = [checkpoint.weights, checkpoint.module_state, checkpoint.extra]
    if checkpoint.optimizer is not None:
        held += [checkpoint.optimizer.entries, [group.settings for group in checkpoint.optimizer.groups]]
    return list(tensors_in(held))


def _chunks(tensor: LazyTensor) -> list[LazyTensor]:
    base = getattr(tensor, "base", tensor)
    return [tile for _, tile in base.tiles] if isinstance(base, Mosaic) else [tensor]


def _storages(tensors: Iterable[LazyTensor]) -> list[Storage]:
    return list(dict.fromkeys(storage for tensor in tensors for storage in tensor.storages()))
