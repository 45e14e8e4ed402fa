"""Whole parameters outside a forward pass, and the checks before a state dict is loaded."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from compat._torch.state_dicts import module_records, with_module_records
from compat.checkpoint.layouts.names import unwrapped
from compat.nn.data_parallel._fsdp.errors import CONVERT_ADVICE, DoesNotFitError
from compat.nn.data_parallel._fsdp.groups import Groups
from compat.nn.data_parallel._fsdp.shards import Shard

# The open shards by their parameter's id. Two wrappers can share a parameter, which is opened once.
_open: weakref.WeakValueDictionary[int, Shard] = weakref.WeakValueDictionary()


@contextlib.contextmanager
def whole_parameters(
    shards: Sequence[Shard], groups: Groups, *, gather_to: torch.device | None, write_back: bool
) -> Iterator[None]:
    """Give the model ordinary parameters.

    Without `gather_to` nothing is communicated, and only this rank's part of them holds real values. That is enough
    to load into.
    """
    with contextlib.ExitStack() as stack:
        for shard in shards:
            if _open.setdefault(id(shard.parameter), shard) is shard:
                stack.callback(_open.pop, id(shard.parameter))
                whole = _whole(shard.parameter.data.reshape(-1), groups, gather_to)
                stack.enter_context(shard.opened(whole, groups, write_back=write_back))
        yield


def _whole(shard: torch.Tensor, groups: Groups, gather_to: torch.device | None) -> torch.Tensor:
    if groups.size == 1:
        return shard.to(gather_to or shard.device)
    if gather_to is not None:
        return groups.all_gather(shard.to(gather_to))
    rows = shard.new_zeros(groups.size, shard.numel())
    rows[groups.rank] = shard
    return rows.view(-1)


def check_local_shards(state: Mapping[str, Any], path: str, shards: Sequence[Shard], groups: Groups) -> None:
    """Refuse a local state dict that was cut for other ranks, before anything is loaded."""
    for shard in shards:
        unit = shard.unit(path, groups)
        saved = state.get(unit.key, state.get(unit.key.removesuffix("_0")) if shard.flattener else None)
        if saved is None and groups.size > 1 and any(member.name in state for member in unit.members):
            raise DoesNotFitError(
                f"{unit.key} is missing, and its parameters are there by name",
                advice="Give a whole state dict to load_state_dict(). Local ones need the wrapping that saved them.",
            )
        if isinstance(saved, torch.Tensor) and saved.shape != shard.parameter.shape:
            raise DoesNotFitError(
                f"{unit.key} has shape {list(saved.shape)}, and a shard at world size {groups.size} has shape "
                f"{list(shard.parameter.shape)}. It was saved at another world size, or by another model or wrapping",
                advice=CONVERT_ADVICE,
            )


def check_not_local(state: Mapping[str, Any], flat_keys: Sequence[str]) -> None:
    """Refuse one rank's shards where a whole state dict is expected."""
    for key in flat_keys:
        if key in state or key.removesuffix("_0") in state:
            raise DoesNotFitError(
                f"the state dict holds {key}, which is one rank's shard",
                advice=f"Give it to load_local_state_dict(), on the ranks that saved it. Otherwise: {CONVERT_ADVICE}",
            )


def with_versions_for(model: nn.Module, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """A copy of the state dict in which each module finds its saved version, whatever wrappers the saving model had."""
    # Wrappers come before the module inside them, so the module's own entry is the one that stays.
    saved = {unwrapped(path): entry for path, entry in module_records(state).items()}
    paths = (path for path, _ in model.named_modules(remove_duplicate=False))
    return with_module_records(state, {path: dict(saved.get(unwrapped(path), {})) for path in paths})
