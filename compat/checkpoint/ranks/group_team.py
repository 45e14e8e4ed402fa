"""A `Team` of the ranks of some process groups."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from compat._collectives import gather_objects, message_device, sending_from
from compat.checkpoint.errors import CheckpointError
from compat.checkpoint.ranks.heartbeat import Heartbeat
from compat.checkpoint.ranks.team import Team

T = TypeVar("T")


class GroupTeam(Team):
    """The ranks that some groups connect, such as the dimensions of a mesh. With no group, this process alone.

    It never makes a group of its own, because every rank of the job would have to help with that.
    NCCL sends from the current GPU, which not every script sets, so `device` names the model's.
    """

    def __init__(self, groups: Iterable[dist.ProcessGroup] = (), device: torch.device | None = None) -> None:
        self._groups, self._device = _widest(groups), device or torch.device("cpu")
        self._global_rank = dist.get_rank() if self._groups else 0
        self._is_patient = False
        self.global_ranks = sorted(self._exchange(None))
        self.size, self.index = len(self.global_ranks), self.global_ranks.index(self._global_rank)

    def patient(self) -> "GroupTeam":
        team = copy.copy(self)
        team._is_patient = bool(self._groups)
        if self._groups and self._device.type == "cpu":  # another thread has another current GPU
            team._device = message_device(self._groups[0])
        return team

    def gather(self, work: Callable[[], T]) -> list[T]:
        failure_here: BaseException | None = None
        heartbeat = Heartbeat(self._exchange, self.size) if self._is_patient else None
        try:
            outcome: Any = work() if heartbeat is None else heartbeat.during(work)
        except BaseException as error:
            failure_here, outcome = error, self._portable(error)
        by_rank = self._exchange(outcome) if heartbeat is None else heartbeat.exchange(outcome)
        outcomes = [outcome for _, outcome in sorted(by_rank.items())]
        if failure_here is not None:
            is_interruption = not isinstance(failure_here, Exception)
            if is_interruption or isinstance(failure_here, CheckpointError):
                raise failure_here
            raise outcome from failure_here
        for other in outcomes:
            if isinstance(other, BaseException):
                raise other
        return outcomes

    def _portable(self, error: BaseException) -> BaseException:
        """The error for the other ranks, of a type that survives pickling."""
        if isinstance(error, KeyboardInterrupt):
            return KeyboardInterrupt()
        if isinstance(error, CheckpointError):
            portable = copy.copy(error)
        else:
            portable = CheckpointError(f"{type(error).__name__}: {error}", advice="Remove that cause, and try again.")
        if self._groups:
            portable.details = [*portable.details, f"(on rank {self._global_rank})"]
        return portable

    def _exchange(self, value: Any) -> dict[int, Any]:
        known = {self._global_rank: value}
        for group in self._groups:
            try:
                with sending_from(self._device):
                    known = {rank: value for theirs in gather_objects(known, group) for rank, value in theirs.items()}
            except RuntimeError as error:
                cause = f"lost contact with another rank ({str(error)[:200]})"
                raise CheckpointError(cause, advice="Every rank of the model must make this call.") from error
        return known


def _widest(groups: Iterable[dist.ProcessGroup]) -> list[dist.ProcessGroup]:
    by_ranks: dict[frozenset[int], dist.ProcessGroup] = {}
    for group in dict.fromkeys(groups):
        by_ranks.setdefault(frozenset(dist.get_process_group_ranks(group)), group)
    return [
        group for ranks, group in by_ranks.items() if len(ranks) > 1 and not any(ranks < other for other in by_ranks)
    ]
