"""The `extra` of a save. Where the ranks pass different ones, such as their places in the data, each is kept."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from compat.checkpoint.contents.checkpoint import RankExtras
from compat.checkpoint.descriptions.protocol import as_wrapper
from compat.checkpoint.errors import UnsupportedError
from compat.checkpoint.live.view import values
from compat.checkpoint.ranks.team import Team
from compat.checkpoint.tensors.compare import blocks
from compat.checkpoint.tensors.lazy import LazyTensor

Extra = dict[Any, Any]


def gather_extras(extra: Any, optimizer: Any, team: Team) -> tuple[Extra, RankExtras | None]:
    """The first rank's `extra`, and all ranks' if they differ. The other ranks get neither."""
    rank_extra = team.run(lambda: _as_saved(extra, optimizer) if team.is_first or extra is not None else None)
    entries = rank_extra or {}
    if team.size == 1:
        return entries, None
    digests = team.gather(lambda: None if rank_extra is None else _digests_by_key(rank_extra))
    first_digests = digests[0] or {}
    if all(rank_digests in (None, first_digests) for rank_digests in digests):
        return entries if team.is_first else {}, None

    # Only the entries that differ are sent, because every rank gets them.
    differing = [key for key, digest in (digests[team.index] or {}).items() if digest != first_digests.get(key)]
    sent = team.gather(lambda: {key: entries[key] for key in differing})
    if not team.is_first:
        return {}, None
    extras: list[Extra | None] = []
    for rank_digests, sent_entries in zip(digests, sent, strict=True):
        if rank_digests is None or rank_digests == first_digests:
            extras.append(None)
        else:
            extras.append({key: sent_entries.get(key, entries.get(key)) for key in rank_digests})
    return entries, RankExtras(dist.get_world_size(), list(team.global_ranks), extras)


def _as_saved(extra: Any, optimizer: Any) -> Extra:
    """One rank's `extra` as plain data, with the state of the optimizer's wrapper added."""
    if extra is not None and not isinstance(extra, Mapping):
        raise UnsupportedError(f"extra is a {type(extra).__name__}", advice="Pass a dict.")
    extra = extra or {}
    if (wrapper := as_wrapper(optimizer)) is not None:  # where reading a fairscale file puts its state
        beside = extra.get("optimizer", {})
        if not isinstance(beside, Mapping):
            cause = f'extra["optimizer"] is needed for the state of {type(optimizer).__name__}'
            raise UnsupportedError(cause, advice="Give that entry another key.")
        extra = {**extra, "optimizer": {**beside, **wrapper._wrapper_state()}}
    return values.saved(extra, "extra")


def _digests_by_key(extra: Extra) -> dict[Any, bytes]:
    return {key: _digest(value) for key, value in extra.items()}


def _digest(value: Any) -> bytes:
    """A hash that is equal for values with the same types and bits."""
    digest = hashlib.sha256(type(value).__name__.encode())
    if isinstance(value, LazyTensor):
        digest.update(repr(value).encode())
        for block in blocks(value):
            digest.update(block.tobytes())
    elif isinstance(value, dict | list | tuple):
        for member in value.items() if isinstance(value, dict) else value:
            digest.update(_digest(member))
    elif isinstance(value, set):
        digest.update(b"".join(sorted(map(_digest, value))))
    else:
        digest.update((hex(value) if isinstance(value, int) else ascii(value)).encode())
    return digest.digest()
