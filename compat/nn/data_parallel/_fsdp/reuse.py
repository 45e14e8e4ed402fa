"""When gathered parameters serve another forward pass, and how the ranks learn that a shard was written to meanwhile.

If all wrappers of a model stay gathered, only the first call after a reduction communicates, as in fairscale. The
ranks may then call it different numbers of times, so they cannot ask each other about writes at each call. Instead a
rank that finds its own shards changed calls a vote. The others join it when they find the same, and all gather again.
A rank that has found nothing joins it before its next reduction, and by then it has used old weights, so all raise.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.distributed as dist

from compat._collectives import combined
from compat.nn.data_parallel._fsdp.groups import Groups


@dataclass
class _Round:
    """The time between two reductions, or two summons, in one shard group. All models of the group share it.

    So after a student's step its teacher gathers again, and sees a moving average that changed only some shards.
    """

    number: int = 0
    ends_with_vote: bool = False


_rounds: weakref.WeakKeyDictionary[dist.ProcessGroup, _Round] = weakref.WeakKeyDictionary()


class Watched(Protocol):
    """A wrapper's engine, which can tell whether its gathered parameters are still those of its shards."""

    def watch_shards(self) -> None:
        """Remember the shards as they are now."""

    def is_as_watched(self) -> bool:
        """Whether the shards are as they were remembered, and nothing has released the gathered parameters since."""


class Stay:
    """The wrappers of one model and one shard group that stay gathered, for the rest of the round.

    `calls_are_even` says that every call of the model communicates anyway. The ranks then vote in each one, and a
    write to a single rank's shard is seen.
    """

    def __init__(self, engines: Sequence[Watched], groups: Groups, device: torch.device, calls_are_even: bool) -> None:
        self._engines, self._groups, self._device, self._calls_are_even = engines, groups, device, calls_are_even
        current = _round_of(groups)
        current.ends_with_vote |= not calls_are_even
        self._round_number = current.number
        for engine in engines:
            engine.watch_shards()

    def may_continue(self) -> bool:
        """Whether the next forward pass may use what is gathered. If not, every rank has come to that answer."""
        if self._round_number != _round_of(self._groups).number:
            return False
        has_changed = not all(engine.is_as_watched() for engine in self._engines)
        if self._calls_are_even:
            return _count_votes(has_changed, self._groups, self._device) == 0
        if has_changed and _count_votes(True, self._groups, self._device) < self._groups.size:
            _start_next_round(self._groups)
            raise _write_was_missed()
        return not has_changed


def end_round(groups: Groups, device: torch.device) -> None:
    """Make every model of the shard group gather in its next call. Call this where all its ranks communicate."""
    ends_with_vote = _round_of(groups).ends_with_vote
    _start_next_round(groups)
    if ends_with_vote and _count_votes(False, groups, device):
        raise _write_was_missed()


def _round_of(groups: Groups) -> _Round:
    return _Round() if groups.shard is None else _rounds.setdefault(groups.shard, _Round())


def _start_next_round(groups: Groups) -> None:
    current = _round_of(groups)
    current.number += 1
    current.ends_with_vote = False


def _count_votes(has_changed: bool, groups: Groups, device: torch.device) -> int:
    """The number of ranks that have found their shards changed."""
    if groups.size == 1:
        return int(has_changed)
    vote = torch.full((1,), has_changed, dtype=torch.int32, device=device)
    return int(combined(vote, groups.connected()))


def _write_was_missed() -> RuntimeError:
    return RuntimeError(
        "between two forward passes, only some ranks' shards were changed, and the other ranks went on with the old "
        "weights. Make such a change on every rank, inside `with model.summon_full_params():`."
    )
