"""Collect the ranks' optimizer state into a snapshot of one step."""

import copy
import itertools
import warnings
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from compat import _collectives
from compat._torch.tensors import write_count
from compat.checkpoint.layouts.optimizer import entries, parameter_ids, settings
from compat.internal.containers import apply_to_tensors, apply_to_type

ALL_RANKS = -1


@dataclass
class Snapshot:
    """All ranks' optimizer state as it was at one consolidation, on the CPU."""

    state: dict[Any, Any]  # by parameter, as in `Optimizer.state`
    extras: dict[str, Any]  # further keys of the optimizer's state dict
    settings: list[dict[str, Any]]


@dataclass
class _TensorOutline:
    """The description of a tensor whose values travel apart."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass
class _Announcement:
    """What a rank tells the others before any tensor moves."""

    recipient: Any
    has_changed: bool
    partition: list[list[tuple[int, ...]]]
    outline: Any


class Consolidation:
    """Holds this rank's snapshot, if it was a recipient, and knows whether the optimizer has moved on since.

    It is changed in place, because Lightning works with a shallow copy of the OSS object.
    """

    def __init__(self) -> None:
        self.snapshots: list[Snapshot] = []  # at most one; callers free it by emptying the list
        self._fingerprint: object = None

    def note_change(self) -> None:
        self._fingerprint = None

    def is_stale(self, optimizer: Optimizer) -> bool:
        """Whether the optimizer has changed since the last consolidation."""
        return self._fingerprint != _fingerprint(optimizer)

    def run(self, optimizer: Optimizer, owned: list[list[torch.Tensor]], recipient: int, group: Any) -> None:
        """Give a snapshot to every rank that any rank names. `owned` lists each rank's parameters."""
        rank, local_parts = dist.get_rank(group), _parts(optimizer)
        outline, tensors = _take_tensors(local_parts)
        partition = list(map(_shapes, owned))
        announcements = _collectives.gather_objects(
            _Announcement(recipient, self.is_stale(optimizer), partition, outline), group
        )
        recipients = _recipients(announcements)
        if any(announcement.partition != partition for announcement in announcements):
            raise RuntimeError("The ranks gave OSS different parameters, or froze different ones before building it.")
        if rank in recipients or any(announcement.has_changed for announcement in announcements):
            self.snapshots.clear()

        collected = []
        for source, announcement in enumerate(announcements):
            if source == rank:
                parts, moving = local_parts, tensors
            else:
                parts, moving = _make_tensors(announcement.outline, "cpu" if rank in recipients else "meta")
            if recipients != [source]:
                _collectives.deliver(moving, source, group)
            moving.clear()  # the walk that filled it leaves a cycle, which would hold the tensors until a collection
            collected.append(parts)
        if rank in recipients:
            collected[rank] = apply_to_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), local_parts)
            self.snapshots.append(_merge(collected, owned, optimizer))
        self._fingerprint = _fingerprint(optimizer)


def _shapes(parameters: list[torch.Tensor]) -> list[tuple[int, ...]]:
    return [tuple(parameter.shape) for parameter in parameters]


def _fingerprint(optimizer: Optimizer) -> object:
    """A value that changes with the state, also when that is changed behind OSS's back, through `.optim`."""
    return apply_to_type(_is_leaf, _identity_and_writes, list(optimizer.state.values()))


def _identity_and_writes(item: Any) -> tuple[int, int | None]:
    return id(item), write_count(item) if torch.is_tensor(item) else None


def _is_leaf(item: object) -> bool:
    return not isinstance(item, dict | list | tuple)


def _parts(optimizer: Optimizer) -> dict[str, Any]:
    """An optimizer's state dict in three parts: each parameter's entry, state of no parameter, and further keys."""
    saved = optimizer.state_dict()
    ids = set(parameter_ids(saved))
    return {
        "entries": entries(saved),
        "shared": {key: value for key, value in saved["state"].items() if key not in ids},
        "extras": {key: value for key, value in saved.items() if key not in ("state", "param_groups")},
    }


def _take_tensors(parts: Any) -> tuple[Any, list[torch.Tensor]]:
    """The parts with a `_TensorOutline` in place of each tensor, and those tensors in order."""
    tensors = []

    def take(tensor: torch.Tensor) -> Any:
        if tensor.layout != torch.strided or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return tensor.cpu()  # shape and dtype do not describe it, so it is pickled
        tensors.append(tensor)
        return _TensorOutline(tuple(tensor.shape), tensor.dtype)

    return apply_to_tensors(take, parts), tensors


def _make_tensors(outline: Any, device: str) -> tuple[Any, list[torch.Tensor]]:
    """The inverse of `_take_tensors`, with empty tensors that are yet to be filled."""
    tensors = []

    def make(slot: _TensorOutline) -> torch.Tensor:
        tensors.append(torch.empty(slot.shape, dtype=slot.dtype, device=device))
        return tensors[-1]

    return apply_to_type(lambda item: isinstance(item, _TensorOutline), make, outline), tensors


def _recipients(announcements: list[_Announcement]) -> list[int]:
    """The ranks that any rank has named."""
    ranks = range(len(announcements))
    for rank, announcement in enumerate(announcements):
        if announcement.recipient != ALL_RANKS and announcement.recipient not in ranks:
            raise ValueError(
                f"Rank {rank} passed recipient_rank={announcement.recipient!r}. "
                f"Pass a rank within the optimizer's group, 0 to {ranks[-1]}, or -1 for all ranks."
            )
    named = [announcement.recipient for announcement in announcements]
    return [rank for rank in ranks if rank in named or ALL_RANKS in named]


def _merge(collected: list[dict[str, Any]], owned: list[list[torch.Tensor]], optimizer: Optimizer) -> Snapshot:
    """Join the ranks' `_parts` into one snapshot. `owned` lists each rank's parameters."""
    state = {}
    for parts, parameters in zip(collected, owned, strict=True):
        for parameter, entry in zip(parameters, parts["entries"], strict=True):
            if entry:
                state[parameter] = entry
    working = [parts for parts, parameters in zip(collected, owned, strict=True) if parameters]
    return Snapshot(
        state={**state, **_common([parts["shared"] for parts in working])},
        extras=_common([parts["extras"] for parts in working]),
        settings=copy.deepcopy([settings(group) for group in optimizer.param_groups]),
    )


def _common(per_rank: list[dict[Any, Any]]) -> dict[Any, Any]:
    """The items on which the ranks agree. State that belongs to no parameter has only one place in the file."""
    common = {}
    for key in dict.fromkeys(itertools.chain(*per_rank)):
        values = [items[key] for items in per_rank if key in items]
        plain = apply_to_type(lambda item: hasattr(item, "tolist"), lambda array: array.tolist(), values)
        if all(value == plain[0] for value in plain):
            common[key] = values[0]
        else:
            warnings.warn(
                f"The optimizer's {key!r} differs between ranks and is left out of the state dict. "
                "To keep it, save `optimizer.optim.state_dict()` on each rank.",
                stacklevel=5,
            )
    return common
