"""Optimizer state under `use_orig_params`: a rank has a stretch of each parameter's elements, or no state for it."""

import itertools
from collections import defaultdict
from operator import itemgetter
from typing import Any

from compat.checkpoint.combining.ranked import Ranked, require_distinct
from compat.checkpoint.contents.advice import ask_for_model, or_weights_only
from compat.checkpoint.contents.checkpoint import Checkpoint, OptimizerState
from compat.checkpoint.descriptions.plain_model import PlainModel
from compat.checkpoint.errors import AmbiguousError, MismatchError, UnsupportedError
from compat.checkpoint.layouts import names
from compat.checkpoint.layouts.optimizer import Entry, state_shape
from compat.checkpoint.sources.saved.envelope import Weights
from compat.checkpoint.sources.saved.saved_optimizer import SavedOptimizer, groups_of
from compat.checkpoint.sources.saved.shard_signs import wrapper_paths
from compat.checkpoint.sources.schemes.fsdp.optimizer import in_plain_order
from compat.checkpoint.sources.schemes.matching import Undecided, only_pairing
from compat.checkpoint.sources.schemes.torch_fsdp.local_weights import flat_keys
from compat.checkpoint.sources.schemes.torch_fsdp.optimizer import (
    require_same_items,
    whole_entry,
    whole_item,
    wrapper_of,
)
from compat.checkpoint.tensors.lazy import Chain, LazyTensor, Span
from compat.checkpoint.tensors.pieces import Piece


class Stretches:
    """Names the ids of the ranks' optimizers, and joins each parameter's state from its stretches.

    `saved` and `weights` have one rank for each shard, in order. A weight of 10 elements may have state of the lengths
    (4, 6, 0) on three ranks. Get the names with `recorded_names` or `names_from`, and pass them to `joined`.
    """

    def __init__(self, checkpoint: Checkpoint, saved: Ranked[SavedOptimizer], weights: Ranked[Weights]) -> None:
        self._checkpoint, self._saved, self._weights = checkpoint, saved, weights
        self._is_local = bool(flat_keys(weights.first))
        self._groups = OptimizerState(groups_of(saved.first.plain), [])
        self._entries = saved.map(lambda rank_state: rank_state.entries)
        # For each id, the shape and the length of its state on each rank.
        self._shapes: list[tuple[tuple[int, ...] | None, ...]] = []
        self._lengths: list[tuple[int, ...]] = []
        for entry_by_rank in zip(*self._entries.values, strict=True):
            shapes = tuple(map(state_shape, entry_by_rank))
            self._shapes.append(shapes)
            self._lengths.append(tuple(shape[0] if shape else 0 for shape in shapes))

    def recorded_names(self) -> list[str] | None:
        """The names that the groups give, if they are those of the original parameters."""
        listed = self._saved.first.listed_names
        return listed if listed is not None and self._all_fit(listed) else None

    def names_from(self, model: PlainModel) -> list[str] | None:
        """The parameter of each id, as the model's optimizer lists them or else as only their order allows."""
        if model.groups is not None:
            if list(map(len, model.groups)) != [group.size for group in self._groups.groups]:
                return None
            as_given = [name for group in model.groups for name in group]
            as_wrapped = [name for group in model.groups for name in self._as_wrapped(group)]
            return next(filter(self._all_fit, (as_given, as_wrapped)), None)
        trainable = [name for name in model.owners if model.parameters[name].trainable]
        slots = self._groups.by_group(range(len(self._shapes)))
        for listed in (model.owners, trainable, self._as_wrapped(model.owners), self._as_wrapped(trainable)):
            try:
                if len(listed) == len(self._shapes) and (paired := only_pairing(slots, listed, self._fits)):
                    return paired
            except Undecided:
                cause = "has optimizer state that fits the parameters in more than one way"
                raise AmbiguousError(cause, advice=ask_for_model(self._checkpoint)) from None
        return None

    def _as_wrapped(self, listed: list[str]) -> list[str]:
        """FSDP moves a module's parameters behind those that it ignores, as the state dict shows."""
        position = {name: index for index, name in enumerate(self._weights.first.tensors)}
        wrapped = []
        for _, of_module in itertools.groupby(listed, names.parent):
            wrapped += sorted(of_module, key=lambda name: position.get(name, 0))
        return wrapped

    def _all_fit(self, listed: list[str]) -> bool:
        return len(set(listed)) == len(listed) and all(map(self._fits, range(len(listed)), listed))

    def _is_whole(self, position: int, name: str) -> bool:
        return set(self._shapes[position]) == {self._checkpoint.weights[name].shape}

    def _fits(self, position: int, name: str) -> bool:
        """Whether the state of the id at `position` can be this parameter's."""
        shapes, lengths = self._shapes[position], self._lengths[position]
        if name not in self._checkpoint.weights or name not in self._weights.first.tensors:
            return False
        if not any(shapes) or self._is_whole(position, name):
            return True
        if any(shape and len(shape) > 1 for shape in shapes):
            return False
        if not self._is_local or isinstance(self._weights.first.tensors[name], Piece):
            return sum(lengths) == self._checkpoint.weights[name].numel
        # A local state dict has the same stretches of the parameter itself.
        is_cut_alike = lengths == tuple(rank.tensors[name].numel for rank in self._weights.values)
        return is_cut_alike and sum(lengths) == self._checkpoint.weights[name].numel

    def joined(self, listed: list[str]) -> OptimizerState:
        """The whole state, given the name of each id."""
        cut = [position for position, name in enumerate(listed) if not self._is_whole(position, name)]
        self._require_flat_order({listed[position]: self._lengths[position] for position in cut})
        entries = [self._entry(position, name) for position, name in enumerate(listed)]

        def stretches_of(rank: list[Entry]) -> list[LazyTensor]:
            return [value for position in cut for value in filter(_is_stretch, rank[position].values())]

        require_distinct(self._entries.map(stretches_of).where(bool), self._checkpoint.findings)
        ordered = [name for group in self._groups.by_group(listed) for name in self._as_plain(group)]
        by_name = dict(zip(listed, entries, strict=True))
        return OptimizerState(self._groups.groups, [by_name[name] for name in ordered], ordered)

    def _as_plain(self, group: list[str]) -> list[str]:
        plain = in_plain_order(self._checkpoint, group)
        return plain if self._as_wrapped(plain) == group else group

    def _require_flat_order(self, lengths: dict[str, tuple[int, ...]]) -> None:
        """A wrapper's parameters lie end to end, so a later one never starts on an earlier rank."""
        wrappers, last = set(wrapper_paths(self._weights.first)), defaultdict[str, int](int)
        for name in (name for name in self._weights.first.tensors if name in lengths and wrappers):
            wrapper = wrapper_of(name, wrappers)
            for rank in (rank for rank, length in enumerate(lengths[name]) if length):
                if rank < last[wrapper]:
                    raise MismatchError(
                        f"has optimizer state for {name}, which lies on a later rank",
                        file=self._saved.files[rank],
                        advice=f"Check that each file's name has its rank. {ask_for_model(self._checkpoint)}",
                    )
                last[wrapper] = rank

    def _entry(self, position: int, name: str) -> Entry:
        entries, findings = self._entries.map(itemgetter(position)), self._checkpoint.findings
        if self._is_whole(position, name):
            return whole_entry(name, entries, findings)
        if not any(self._lengths[position]):
            entries = entries.where(bool)
            if any(_is_stretch(value) for entry in entries.values for value in entry.values()):
                raise _not_elementwise(name)
            return whole_entry(name, entries, findings) if entries.values else {}
        entries = entries.at([rank for rank, length in enumerate(self._lengths[position]) if length])
        require_same_items(name, entries)
        return {key: self._item(name, key, entries.map(itemgetter(key))) for key in entries.first}

    def _item(self, name: str, key: str, values: Ranked[Any]) -> Any:
        if key == "step" or not any(map(_is_stretch, values.values)):
            if any(isinstance(value, list | tuple | dict) for value in values.values):
                raise _not_elementwise(name)
            return whole_item(f"{key} of {name}", values, self._checkpoint.findings)
        values.require_same(
            lambda value: str(value.dtype) if _is_stretch(value) else "no vector",
            lambda odd, usual: f"{key} of {name} is {odd} here and {usual} there",
        )
        return Span(Chain(values.values), self._checkpoint.weights[name].shape)


def _is_stretch(value: object) -> bool:
    return isinstance(value, LazyTensor) and bool(value.shape) and value.numel > 0


def _not_elementwise(name: str) -> UnsupportedError:
    cause = f"the optimizer state of {name} is not elementwise, so the ranks' stretches of it cannot be joined"
    return UnsupportedError(cause, advice=f"Resume it on the ranks that saved it. {or_weights_only()}")
