"""The state dicts that torch makes for a sharded model: whole shapes, with sharded tensors in place of the values."""

import itertools
from dataclasses import replace
from operator import itemgetter
from typing import Any

from compat.checkpoint.combining.ranked import Ranked, first_difference, show
from compat.checkpoint.contents.advice import ONE_SAVE, or_weights_only
from compat.checkpoint.contents.checkpoint import Checkpoint, Findings, OptimizerState
from compat.checkpoint.errors import DamagedError, blaming
from compat.checkpoint.layouts import names
from compat.checkpoint.layouts.optimizer import Entry, parameter_ids
from compat.checkpoint.sources.saved.envelope import Weights
from compat.checkpoint.sources.saved.saved_optimizer import SavedOptimizer, require_sound
from compat.checkpoint.sources.saved.shard_signs import wrapper_paths
from compat.checkpoint.sources.schemes.fsdp.optimizer import in_plain_order
from compat.checkpoint.sources.schemes.torch_fsdp.piece_joining import (
    join_pieces,
    pieces_among,
    require_equal_copies,
    require_recorded_ranks,
)
from compat.checkpoint.sources.schemes.torch_fsdp.weights import plain_name
from compat.checkpoint.tensors.lazy import LazyTensor
from compat.checkpoint.tensors.pieces import Piece


def pieces_of(saved: SavedOptimizer) -> list[Piece]:
    """The sharded tensors in the state, in the same order on every rank."""
    return pieces_among(entry[key] for entry in saved.entries for key in sorted(entry, key=str))


def as_one_optimizer(saved: Ranked[SavedOptimizer], findings: Findings) -> Ranked[SavedOptimizer]:
    """Require the same groups of every rank, and give their members plain names."""
    for file, rank_state in zip(saved.files, saved.values, strict=True):
        with blaming(file):
            require_sound(rank_state, findings)
    saved.require_same(_group_items, first_difference)
    saved = saved.map(_with_plain_names)
    for listed in (parameter_ids(saved.first.plain), saved.first.listed_names or []):
        if len(set(listed)) < len(listed):
            raise DamagedError(
                "has optimizer groups with a parameter twice", file=saved.files[0], advice=or_weights_only()
            )
    return saved


def _group_items(saved: SavedOptimizer) -> dict[str, Any]:
    groups = enumerate(saved.plain["param_groups"])
    return {f"{key} of group {number}": value for number, group in groups for key, value in group.items()}


def _with_plain_names(saved: SavedOptimizer) -> SavedOptimizer:
    if saved.listed_names is None:
        return saved
    groups = [
        {**group, "param_names": list(map(plain_name, group.get("param_names", group["params"])))}
        for group in saved.plain["param_groups"]
    ]
    return replace(saved, ranks=[{**saved.plain, "param_groups": groups}])


def with_pieces_joined(saved: Ranked[SavedOptimizer], findings: Findings) -> Ranked[SavedOptimizer]:
    """The whole state, as if the first file held it."""
    require_recorded_ranks(saved.map(pieces_of), findings)
    entries, ids = saved.map(lambda rank_state: rank_state.entries), parameter_ids(saved.first.plain)
    state = {key: whole_entry(key, entries.map(itemgetter(position)), findings) for position, key in enumerate(ids)}
    whole = replace(saved.first, ranks=[{**saved.first.plain, "state": state}])
    return Ranked([whole], saved.files[:1], [0])


def whole_entry(parameter: object, entries: Ranked[Entry], findings: Findings) -> Entry:
    """One parameter's state, from ranks that each have a piece or a copy of every item."""
    require_same_items(parameter, entries)
    return {key: whole_item(f"{key} of {parameter}", entries.map(itemgetter(key)), findings) for key in entries.first}


def require_same_items(parameter: object, entries: Ranked[Entry]) -> None:
    entries.require_same(dict.fromkeys, lambda *pair: f"in the state of {parameter}, {first_difference(*pair)}")


def whole_item(label: str, values: Ranked[Any], findings: Findings) -> Any:
    """One item of a parameter's state: joined if the ranks have pieces of it, and otherwise their common value."""
    if pieces_among(values.values):
        return join_pieces(label, values, findings)
    if all(isinstance(value, LazyTensor) and value.numel > 1 for value in values.values):
        require_equal_copies(label, [list(zip(values.files, values.values, strict=True))], findings)
    else:
        values.require_same(
            lambda value: value,
            lambda odd, usual: f"{label} is {show(odd)} here and {show(usual)} there",
            f"{ONE_SAVE} {or_weights_only()}",
        )
    return values.first


def wrapper_of(name: str, wrappers: set[str]) -> str:
    """The innermost wrapper around a parameter."""
    path = names.parent(name)
    while path and path not in wrappers:
        path = names.parent(path)
    return path


def in_the_models_order(checkpoint: Checkpoint, state: OptimizerState, weights: Weights) -> OptimizerState:
    """Undo the order that FSDP gave each group. Any other order is the script's own, and stays."""
    wrappers = set(wrapper_paths(weights))
    position = {name: index for index, name in enumerate(checkpoint.weights)}
    ordered: list[str] = []
    for group in state.by_group(state.names or []):
        sharded = [name for name in group if isinstance(weights.tensors.get(name), Piece)]
        is_fsdps = bool(wrappers and sharded) and _is_fsdps_order(sharded, position, wrappers)
        ordered += in_plain_order(checkpoint, group) if is_fsdps else group
    entries = dict(zip(state.names or [], state.entries, strict=True))
    return replace(state, names=ordered, entries=[entries[name] for name in ordered])


def _is_fsdps_order(group: list[str], position: dict[str, int], wrappers: set[str]) -> bool:
    """FSDP lists original parameters in the model's order, and flattened ones wrapper by wrapper."""
    if group == sorted(group, key=position.__getitem__):
        return True
    by_wrapper = [
        list(of_wrapper) for _, of_wrapper in itertools.groupby(group, lambda name: wrapper_of(name, wrappers))
    ]
    is_by_wrapper = len(by_wrapper) == len({wrapper_of(name, wrappers) for name in group})
    return is_by_wrapper and all(
        of_wrapper == sorted(of_wrapper, key=position.__getitem__) for of_wrapper in by_wrapper
    )
