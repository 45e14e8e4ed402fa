"""Recognise an optimizer's state dict in any of fairscale's forms, and undo what was done to its values."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from compat.checkpoint.containers.objects import TextKeyed, as_dict
from compat.checkpoint.contents.advice import or_weights_only
from compat.checkpoint.contents.checkpoint import Findings, Group, OptimizerState
from compat.checkpoint.errors import DamagedError, UnsupportedError
from compat.checkpoint.layouts import oss
from compat.checkpoint.layouts.optimizer import Entry, entries, parameter_ids, settings
from compat.checkpoint.sources.saved.plain_data import PlainData
from compat.checkpoint.tensors.lazy import LazyTensor, Span, scaled

_STRUCTURE = {"state", "states", "param_groups", "partition", "local_state_dict", "param_id_map", "optim_scale"}
_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass
class SavedOptimizer:
    """An optimizer's state dict as one file has it. It may be whole, or one rank's share."""

    ranks: list[dict[str, Any]]  # plain state dicts: one, or each rank's from OSS generations 1 to 3
    generation: int = 4
    wrapper_of: dict[int, Any] | None = None  # `param_id_map` of gathered state
    is_one_rank: bool = False  # OSS said so itself
    surplus: dict[str, Any] = field(default_factory=dict)  # such as `loss_scale` and AdaScale's entry
    flaw: str | None = None  # what is malformed; the rest is then empty
    lost_state: Findings = field(default_factory=Findings)  # what could not become plain data
    lost_settings: Findings = field(default_factory=Findings)

    @property
    def plain(self) -> dict[str, Any]:
        """The first, and usually the only, plain state dict."""
        return self.ranks[0]

    @property
    def plain_surplus(self) -> dict[str, Any]:
        """The surplus, without what only FSDP's gathering needs."""
        return {key: value for key, value in self.surplus.items() if key != "uncollected_local_ids"}

    @property
    def entries(self) -> list[Entry]:
        return [entry for saved in self.ranks for entry in entries(saved)]

    @property
    def listed_names(self) -> list[str] | None:
        """The names that the groups themselves give."""
        names = [name for group in self.plain["param_groups"] for name in group.get("param_names", group["params"])]
        return names if names and all(isinstance(name, str) for name in names) else None


def is_optimizer(value: dict) -> bool:
    """Whether a dict is an optimizer's state dict: torch's, or OSS's of any generation."""
    ranks = value.get("states", value.get("state"))
    if isinstance(ranks, list) and "partition" not in value:
        return bool(ranks) and all(isinstance(rank, dict) and _has_groups(rank) for rank in ranks)
    return _has_groups(value)


def _has_groups(value: dict) -> bool:
    groups = value.get("param_groups")
    return isinstance(groups, list) and all(
        isinstance(group, dict)
        and isinstance(group.get("params"), list | tuple)
        and all(isinstance(key, int | str) for key in group["params"])
        for group in groups
    )


def saved_optimizer(value: dict) -> SavedOptimizer:
    """Take a state dict apart. A flaw is only recorded, since the user may want the weights alone."""
    value = _with_ids_as_numbers({"state": {}, **value})
    if (flaw := next(_flaws(value), None)) is not None:
        return SavedOptimizer([{"state": {}, "param_groups": []}], flaw=flaw)
    generation = oss.generation(value)
    saved = SavedOptimizer([], generation, value.get("param_id_map"), value.get("local_state_dict") is True)
    saved.surplus = {key: item for key, item in value.items() if key not in _STRUCTURE}
    plain_state, plain_settings = PlainData(saved.lost_state), PlainData(saved.lost_settings)
    for rank in oss.split_ranks(value) if generation < 4 else [value]:
        ids, state = set(parameter_ids(rank)), {}
        for key, entry in (as_dict(rank["state"]) or {}).items():
            if isinstance(key, str) and key not in ids:
                saved.surplus[key] = entry
            elif entry is not None:
                entry = plain_state.convert(entry, ("state", key)) or {}
                state[key] = _unscaled(dict(entry), rank.get("optim_scale", 1))
        groups = plain_settings.convert(rank["param_groups"], ("param_groups",))
        saved.ranks.append({"state": state, "param_groups": groups})
    return saved


def _with_ids_as_numbers(value: dict) -> dict:
    """A dcp folder keeps only text as keys, so state by position comes back under "0", "1" and so on."""
    if not isinstance(value["state"], TextKeyed) or not _has_groups(value):
        return value
    ids = {str(key): key for key in parameter_ids(value)}
    return {**value, "state": {ids.get(key, key): entry for key, entry in value["state"].items()}}


def _flaws(value: dict) -> Iterator[str]:
    """What no optimizer saves. Each check may rely on those before it."""
    if not _is_a_map_of_ids(value.get("param_id_map", {})) or not _are_ids(value.get("uncollected_local_ids") or []):
        yield "its param_id_map"
    generation = oss.generation(value)
    if generation == 3 and not _is_a_partition(value["partition"], len(value["state"])):
        yield "its partition"
    if generation == 1 and not isinstance(value["states"], list):
        yield "its states"
    for rank in oss.split_ranks(value) if generation < 4 else [value]:
        yield from _flaws_of_one_rank(rank)


def _flaws_of_one_rank(rank: Any) -> Iterator[str]:
    if not isinstance(rank, dict) or not _has_groups(rank):
        yield "its groups"
    for group in rank["param_groups"]:
        listed = group.get("param_names", group["params"])
        if not isinstance(listed, list | tuple) or len(listed) != len(group["params"]):
            yield "its param_names"
    state, ids = as_dict(rank.get("state")), set(parameter_ids(rank))
    scale = rank.get("optim_scale", 1)
    if state is None or not isinstance(scale, int | float) or not scale:
        yield "its state"
    for key, entry in (state or {}).items():
        is_surplus = isinstance(key, str) and key not in ids
        if entry is not None and not is_surplus and not _is_an_entry(entry):
            yield f"the state of parameter {key}"


def _are_ids(values: Any) -> bool:
    return isinstance(values, list | tuple) and all(type(value) is int for value in values)


def _is_a_map_of_ids(value: Any) -> bool:
    return isinstance(value, dict) and _are_ids(
        [*value, *(wrapper for wrapper in value.values() if wrapper is not None)]
    )


def _is_a_partition(ranges: Any, count: int) -> bool:
    is_list = isinstance(ranges, list | tuple) and len(ranges) == count > 0
    return is_list and all(_are_ids(bounds) and len(bounds) == 2 for bounds in ranges)


def _is_a_factor(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, LazyTensor) and value.numel == 1)


def _is_an_entry(entry: Any) -> bool:
    items = as_dict(entry)
    if items is None:
        return False
    return all(_is_a_factor(items.get(f"{key}_scale", 1)) for key in _MOMENTS)


def require_sound(saved: SavedOptimizer, findings: Findings) -> None:
    """Raise what `saved_optimizer` recorded, now that the state is wanted."""
    if saved.flaw is not None:
        raise DamagedError(f"has optimizer state that is malformed in {saved.flaw}", advice=or_weights_only())
    for lost in saved.lost_state.not_kept:
        raise UnsupportedError(f"has optimizer state that is not plain data ({lost})", advice=or_weights_only())
    findings.not_kept[:] = dict.fromkeys([*findings.not_kept, *saved.lost_settings.not_kept])
    for rank in saved.ranks:
        if sum(map(bool, entries(rank))) != sum(map(bool, rank["state"].values())):
            raise DamagedError("has optimizer state that belongs to none of its groups", advice=or_weights_only())


def _unscaled(entry: Entry, optim_scale: float) -> Entry:
    """fp16 moments are stored scaled: by fairseq with each rank's own factors, by fairscale's Adam with one."""
    for key in _MOMENTS:
        if isinstance(entry.get(key), LazyTensor) and (f"{key}_scale" in entry or optim_scale != 1):
            factor = entry.pop(f"{key}_scale", 1 / optim_scale)
            entry[key] = scaled(entry[key], factor.item() if isinstance(factor, LazyTensor) else factor)
    return entry


def groups_of(saved: dict[str, Any]) -> list[Group]:
    return [Group(settings(group), len(group["params"])) for group in saved["param_groups"]]


def separate_entries(optimizer: OptimizerState) -> None:
    """Let no two parameters share a value, which would be stepped twice. State that is all None is no state."""
    for position, entry in enumerate(optimizer.entries):
        optimizer.entries[position] = _own_copy(entry) if any(value is not None for value in entry.values()) else {}


def _own_copy(value: Any) -> Any:
    if isinstance(value, LazyTensor):
        return Span(value, value.shape)
    if isinstance(value, list | tuple):
        return type(value)(map(_own_copy, value))
    return {key: _own_copy(item) for key, item in value.items()} if isinstance(value, dict) else value
