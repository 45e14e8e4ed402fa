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
    """A piece that one rank writes. `values` is set where they can be reached: in that rank's memory, or in a file."""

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

    def __init__(self, offers: Sequence[SaveOffer], own: Holdings, team: Team, spread: bool) -> None:
        self._offers, self._own, self._team, self._spread = offers, own, team, spread
        self._loads = [0] * team.size
        self._drifted: list[str] = []
        self.chunks: list[RankChunk] = []
        self.checkpoint = self._merged()

    def _merged(self) -> Checkpoint:
        offers = self._offers
        owners = {name: owner for offer in offers for name, owner in offer.owners.items()}
        owners = {name: owners[name] for name in in_expert_order(owners, self._own.expert_layers)}
        buffers = set().union(*(offer.buffers for offer in offers))
        frozen = set().union(*(offer.frozen for offer in offers))
        tensors = {name: self._tensor((name, None), name in buffers) for name in dict.fromkeys(owners.values())}
        checkpoint = Checkpoint({name: tensors[owner] for name, owner in owners.items()}, buffers=buffers)
        checkpoint.ties = {name: owner for name, owner in owners.items() if name != owner}
        checkpoint.module_state = {k: v for offer in reversed(offers) for k, v in offer.module_state.items()}
        states = (item for offer in offers for item in offer.module_state.items())
        self._drifted += dict.fromkeys(
            name for name, own in states if not same_value(own, checkpoint.module_state[name])
        )
        checkpoint.module_versions = self._own.versions
        parameters = {n: ModelParameter(tensors[o].shape, o not in frozen, o) for n, o in owners.items()}
        checkpoint.model = PlainModel({n: p for n, p in parameters.items() if n not in buffers}, {}, list(owners))
        checkpoint.optimizer = self._optimizer()
        if self._drifted:
            checkpoint.findings.notice(f"Copies differ; the first rank's are saved: {listing(self._drifted, None)}.")
        return checkpoint

    def _tensor(self, key: Key, from_first: bool = False) -> LazyTensor:
        label = key[0] if key[1] is None else f"the optimizer state {key[1]} of {key[0]}"
        offered = {index: offer.tensors[key] for index, offer in enumerate(self._offers) if key in offer.tensors}
        kinds = {index: f"{own.dtype}{list(own.shape)}" for index, own in offered.items()}
        self._require_same(label, kinds, "Nothing was saved. All ranks must build the same model.")
        dtype, shape, _ = next(iter(offered.values()))
        holders: dict[Box, list[int]] = {}
        for index, own in offered.items():
            for box in own.boxes:
                holders.setdefault(box, []).append(index)
        if sum(math.prod(sizes) for _, sizes in holders) != math.prod(shape):
            advice = "Nothing was saved. Pass a process_group that has all ranks of the model."
            raise MismatchError(f"the ranks that take part do not hold {label} exactly once", advice=advice)
        tiles = []
        for box, indices in holders.items():
            is_free = self._are_equal(label, offered, box, indices) and self._spread and not from_first
            writer = min(indices, key=self._loads.__getitem__) if is_free else indices[0]
            chunk = RankChunk(dtype, box[1], writer, self._own.views[key, box] if writer == self._team.index else None)
            self._loads[writer] += chunk.nbytes
            self.chunks.append(chunk)
            tiles.append((box[0], chunk))
        return Mosaic(dtype, shape, tiles)

    def _are_equal(self, label: str, offered: Mapping[int, OfferedTensor], box: Box, indices: list[int]) -> bool:
        first = offered[indices[0]].boxes[box]
        unequal = [index for index in indices if offered[index].boxes[box] != first]
        for index in unequal:
            pairs = zip(first.sample, offered[index].boxes[box].sample, strict=True)
            if any(
                abs(a - b) > assumptions.LIVE_NOISE + assumptions.LIVE_DRIFT * max(map(abs, first.sample))
                for a, b in pairs
            ):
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
            self._require_same_items(f"group {number}", {index: own for index, (own, _) in enumerate(copies)})
            members = in_expert_order(dict.fromkeys(name for _, own in copies for name in own), self._own.expert_layers)
            groups.append(Group(copies[0][0], len(members)))
            names += members
        return OptimizerState(groups, list(map(self._entry, names)), names, positional=self._own.is_partitioned)

    def _entry(self, name: str) -> Entry:
        entries = {index: offer.state[name] for index, offer in enumerate(self._offers) if name in offer.state}
        self._require_same_items(f"the optimizer state of {name}", entries)
        first = next(iter(entries.values()), {})
        return {key: self._tensor((name, key)) if value is ... else value for key, value in first.items()}

    def _require_same_items(self, label: str, dicts: Mapping[int, dict[str, Any]]) -> None:
        self._require_same(f"the keys of {label}", {i: sorted(map(str, own)) for i, own in dicts.items()}, _IN_STEP)
        for key in next(iter(dicts.values()), {}):
            self._require_same(f"{key} in {label}", {index: own[key] for index, own in dicts.items()}, _IN_STEP)

    def _require_same(self, label: str, by_index: Mapping[int, Any], advice: str) -> None:
        found = [(self._team.global_ranks[index], value) for index, value in by_index.items()]
        for rank, value in found[1:]:
            if not same_value(value, found[0][1]):
                cause = f"{show(found[0][1])} on rank {found[0][0]}, and {show(value)} on rank {rank}"
                raise MismatchError(f"the ranks disagree on {label}: {cause}", advice=advice)
