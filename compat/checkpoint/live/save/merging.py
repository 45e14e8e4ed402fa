"""Make one `Checkpoint` of the ranks' offers. Every rank gets the same, and so knows who writes which piece."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from compat.checkpoint.combining.ranked import show
from compat.checkpoint.contents.checkpoint import Checkpoint, Group, OptimizerState
from compat.checkpoint.descriptions.plain_model import ModelParameter, PlainModel
from compat.checkpoint.errors import MismatchError, listing
from compat.checkpoint.layouts.experts import in_expert_order
from compat.checkpoint.layouts.optimizer import Entry
from compat.checkpoint.live.save.offers import Holdings, Key, OfferedTensor, SaveOffer
from compat.checkpoint.policy import assumptions
from compat.checkpoint.ranks.team import Team
from compat.checkpoint.tensors import boxes
from compat.checkpoint.tensors.boxes import Box, Shape
from compat.checkpoint.tensors.compare import same_value
from compat.checkpoint.tensors.dtypes import DType
from compat.checkpoint.tensors.lazy import LazyTensor, Mosaic, to_bits

_IN_STEP = "Nothing was saved. All ranks must build the same optimizer, and take the same steps."


class RankChunk(LazyTensor):
    """A piece that one rank writes. `values` is set where they can be reached: in its memory, or in a file."""

    __slots__ = ("values", "writer")

    def __init__(self, dtype: DType, shape: Shape, writer: int, values: torch.Tensor | LazyTensor | None) -> None:
        super().__init__(dtype, shape)
        self.writer, self.values = writer, values

    def fill_box(self, offsets: Shape, out: np.ndarray) -> None:
        if isinstance(self.values, LazyTensor):
            return self.values.fill_box(offsets, out)
        assert self.values is not None
        out[...] = to_bits(self.values[boxes.index(offsets, out.shape)]).reshape(out.shape)


class Merger:
    """Builds the checkpoint. With `spread`, ranks that hold copies take turns. Otherwise the first of them writes."""

    def __init__(self, offers: Sequence[SaveOffer], holdings: Holdings, team: Team, spread: bool) -> None:
        self._offers, self._holdings, self._team, self._spread = offers, holdings, team, spread
        self._bytes_by_writer = [0] * team.size
        self._drifted: list[str] = []  # what the ranks hold nearly equal copies of
        self.chunks: list[RankChunk] = []
        self.checkpoint = self._merged()

    def _merged(self) -> Checkpoint:
        owners: dict[str, str] = {}
        buffers: set[str] = set()
        frozen: set[str] = set()
        for offer in self._offers:
            owners |= offer.owners
            buffers |= offer.buffers
            frozen |= offer.frozen
        owners = {name: owners[name] for name in in_expert_order(owners, self._holdings.expert_layers)}
        tensors = {name: self._tensor((name, None), name in buffers) for name in dict.fromkeys(owners.values())}
        checkpoint = Checkpoint({name: tensors[owner] for name, owner in owners.items()}, buffers=buffers)
        checkpoint.ties = {name: owner for name, owner in owners.items() if name != owner}
        checkpoint.module_state = self._module_state()
        checkpoint.module_versions = self._holdings.versions
        parameters = {}
        for name, owner in owners.items():
            if name not in buffers:
                parameters[name] = ModelParameter(tensors[owner].shape, owner not in frozen, owner)
        checkpoint.model = PlainModel(parameters, {}, list(owners))
        checkpoint.optimizer = self._optimizer()
        if self._drifted:
            checkpoint.findings.notice(f"Copies differ; the first rank's are saved: {listing(self._drifted, None)}.")
        return checkpoint

    def _module_state(self) -> dict[str, Any]:
        """Each module's extra state, from the first rank that has it."""
        merged: dict[str, Any] = {}
        for offer in reversed(self._offers):
            merged |= offer.module_state
        for offer in self._offers:
            for name, state in offer.module_state.items():
                if not same_value(state, merged[name]) and name not in self._drifted:
                    self._drifted.append(name)
        return merged

    def _tensor(self, key: Key, from_first: bool = False) -> LazyTensor:
        """One whole tensor as a mosaic of the ranks' pieces, with a writer for each."""
        label = key[0] if key[1] is None else f"the optimizer state {key[1]} of {key[0]}"
        offered = {index: offer.tensors[key] for index, offer in enumerate(self._offers) if key in offer.tensors}
        kinds = {index: f"{tensor.dtype}{list(tensor.shape)}" for index, tensor in offered.items()}
        self._require_same(label, kinds, "Nothing was saved. All ranks must build the same model.")
        dtype, shape, _ = next(iter(offered.values()))
        holders: dict[Box, list[int]] = {}
        for index, tensor in offered.items():
            for box in tensor.boxes:
                holders.setdefault(box, []).append(index)
        if sum(math.prod(sizes) for _, sizes in holders) != math.prod(shape):
            advice = "Nothing was saved. Pass a process_group that has all ranks of the model."
            raise MismatchError(f"the ranks that take part do not hold {label} exactly once", advice=advice)
        tiles = []
        for box, indices in holders.items():
            is_free = self._are_equal(label, offered, box, indices) and self._spread and not from_first
            writer = min(indices, key=self._bytes_by_writer.__getitem__) if is_free else indices[0]
            values = self._holdings.views[key, box] if writer == self._team.index else None
            chunk = RankChunk(dtype, box[1], writer, values)
            self._bytes_by_writer[writer] += chunk.nbytes
            self.chunks.append(chunk)
            tiles.append((box[0], chunk))
        return Mosaic(dtype, shape, tiles)

    def _are_equal(self, label: str, offered: Mapping[int, OfferedTensor], box: Box, indices: list[int]) -> bool:
        """Whether the copies of a box that some ranks hold have the same bits. Far apart, they are refused."""
        first = offered[indices[0]].boxes[box]
        unequal = [index for index in indices if offered[index].boxes[box] != first]
        for index in unequal:
            if _are_far_apart(first.sample, offered[index].boxes[box].sample):
                ranks = self._team.global_ranks
                raise MismatchError(
                    f"{label} should be a copy on ranks {ranks[indices[0]]} and {ranks[index]}, and differs",
                    advice="Nothing was saved. Start the ranks from the same weights, and average its gradient. If "
                    "each rank has a part of its own, make it a DTensor, or give it a name of its own on each rank.",
                )
        if unequal and label not in self._drifted:
            self._drifted.append(label)
        return not unequal

    def _optimizer(self) -> OptimizerState | None:
        counts = {index: offer.groups and len(offer.groups) for index, offer in enumerate(self._offers)}
        self._require_same("the number of the optimizer's groups", counts, _IN_STEP)
        if self._offers[0].groups is None:
            return None
        groups, names = [], []
        for number, copies in enumerate(zip(*(offer.groups or () for offer in self._offers), strict=True)):
            settings_by_rank = {}
            listed: list[str] = []
            for index, (settings, member_names) in enumerate(copies):
                settings_by_rank[index] = settings
                listed += member_names
            self._require_same_items(f"group {number}", settings_by_rank)
            members = in_expert_order(dict.fromkeys(listed), self._holdings.expert_layers)
            groups.append(Group(settings_by_rank[0], len(members)))
            names += members
        return OptimizerState(groups, list(map(self._entry, names)), names, positional=self._holdings.is_partitioned)

    def _entry(self, name: str) -> Entry:
        """The optimizer state of one parameter, with whole tensors."""
        entries = {index: offer.state[name] for index, offer in enumerate(self._offers) if name in offer.state}
        self._require_same_items(f"the optimizer state of {name}", entries)
        first = next(iter(entries.values()), {})
        return {key: self._tensor((name, key)) if value is ... else value for key, value in first.items()}

    def _require_same_items(self, label: str, dicts: Mapping[int, dict[str, Any]]) -> None:
        keys = {index: sorted(map(str, items)) for index, items in dicts.items()}
        self._require_same(f"the keys of {label}", keys, _IN_STEP)
        for key in next(iter(dicts.values()), {}):
            self._require_same(f"{key} in {label}", {index: items[key] for index, items in dicts.items()}, _IN_STEP)

    def _require_same(self, label: str, by_index: Mapping[int, Any], advice: str) -> None:
        by_rank = [(self._team.global_ranks[index], value) for index, value in by_index.items()]
        for rank, value in by_rank[1:]:
            first_rank, first_value = by_rank[0]
            if not same_value(value, first_value):
                cause = f"{show(first_value)} on rank {first_rank}, and {show(value)} on rank {rank}"
                raise MismatchError(f"the ranks disagree on {label}: {cause}", advice=advice)


def _are_far_apart(sample: Sequence[float], other: Sequence[float]) -> bool:
    """Whether samples of two copies differ by more than ranks that train together can drift apart."""
    allowed = assumptions.LIVE_NOISE + assumptions.LIVE_DRIFT * max(map(abs, sample), default=0)
    return any(abs(first - second) > allowed for first, second in zip(sample, other, strict=True))
