"""What each rank tells the others before a save: the pieces that it holds, and its small state."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from zlib_ng.zlib_ng import crc32

from compat._torch.dtensor import dtensor_layout, sharded_dim
from compat.checkpoint.errors import UnsupportedError, listing
from compat.checkpoint.layouts.names import EXTRA_STATE, join, parent
from compat.checkpoint.layouts.optimizer import Entry
from compat.checkpoint.live.save.hook_saving import state_of
from compat.checkpoint.live.view import hooks, pieces, values
from compat.checkpoint.live.view.model import LiveModel, LiveTensor
from compat.checkpoint.live.view.optimizer import SCALAR_STATE, LiveOptimizer
from compat.checkpoint.live.view.pieces import LivePiece
from compat.checkpoint.tensors.boxes import Box, Shape, index, tiles
from compat.checkpoint.tensors.dtypes import DType
from compat.checkpoint.tensors.lazy import to_bits
from compat.checkpoint.tensors.storage import BLOCK_BYTES

_SAMPLE_SIZE = 8

Key = tuple[str, str | None]  # a parameter's name, and None for its values or else a key of its optimizer state


class Fingerprint(NamedTuple):
    """Enough of a piece to tell whether another rank's is equal, close, or unrelated."""

    checksum: int = 0
    sample: tuple[float, ...] = ()  # only of a parameter


class OfferedTensor(NamedTuple):
    """A whole tensor's dtype and shape, and the boxes of it that one rank holds."""

    dtype: DType
    shape: Shape
    boxes: dict[Box, Fingerprint]


@dataclass
class SaveOffer:
    """All that one rank tells the others. It has no values of large tensors, only where their pieces lie."""

    owners: dict[str, str] = field(default_factory=dict)  # every name in order, with the first name of its tensor
    buffers: set[str] = field(default_factory=set)
    frozen: set[str] = field(default_factory=set)
    tensors: dict[Key, OfferedTensor] = field(default_factory=dict)
    module_state: dict[str, Any] = field(default_factory=dict)
    groups: list[tuple[dict[str, Any], list[str]]] | None = None  # each with its settings and its members' names
    state: dict[str, Entry] = field(default_factory=dict)  # with `...` for what is in `tensors`


class Holdings:
    """One rank's `offer`, and the `views` of live tensors that stand behind it."""

    def __init__(self, model: LiveModel, optimizer: LiveOptimizer | None, rank: int, ranks: int) -> None:
        state = state_of(model, [] if optimizer is None else list(itertools.chain(*optimizer.groups)))
        self.offer = SaveOffer()
        self.versions = state.versions if ranks == 1 else _with_all_experts(state.versions, model)
        self.notices = hooks.notices(model)
        self.is_partitioned = optimizer is not None and optimizer.is_partitioned
        self.views: dict[tuple[Key, Box], torch.Tensor] = {}
        self._ranks = ranks
        renamed = _names_of_experts(model, rank) if ranks > 1 else {}
        self.expert_layers = list(model.experts.ranks)
        self._names = {tensor: renamed.get(key, key) for tensor, key in state.keys.items()}
        tensors = {renamed.get(key, key): tensor for key, tensor in state.tensors.items()}
        self.offer.owners = {name: self._names[tensor] for name, tensor in tensors.items()}
        self.offer.buffers = {name for name, tensor in tensors.items() if not tensor.is_parameter}
        trained = {name for tensor, name in self._names.items() if tensor.holder.requires_grad}
        self.offer.frozen = set(self._names.values()) - trained
        for tensor in dict.fromkeys(tensors.values()):
            self._add((self._names[tensor], None), tensor.holder, tensor.shape, tensor.pieces)
        for name, value in state.others.items():
            self.offer.module_state[renamed.get(name, name)] = values.saved(value, name)
        if retyped := [name for name, value in state.others.items() if values.changes_types(value)]:
            self.notices.append(
                f"Objects in {listing(retyped, None)} are saved as plain data. load gives them the types that the "
                "module's state has at that time."
            )
        if optimizer is not None:
            self._add_optimizer(model, optimizer)

    def _add(self, key: Key, tensor: torch.Tensor, shape: Shape, held: list[LivePiece]) -> None:
        """Offer this rank's pieces of a weight, a buffer or a tensor of optimizer state."""
        name, state_key = key
        dtype, local, boxes = values.require_dtype(tensor, name), pieces.local_values(tensor), {}
        is_compared = self._ranks > 1 and name not in self.offer.buffers and not _has_no_copies(tensor, self._ranks)
        for piece in held:
            view = self.views[key, piece.box] = piece.of(local)
            if is_compared:
                boxes[piece.box] = Fingerprint(_checksum(view), _sample(view) if state_key is None else ())
            else:
                boxes[piece.box] = Fingerprint()
        self.offer.tensors[key] = OfferedTensor(dtype, shape, boxes)

    def _add_optimizer(self, model: LiveModel, optimizer: LiveOptimizer) -> None:
        self.offer.groups = []
        for number, (settings, group) in enumerate(zip(optimizer.settings, optimizer.groups, strict=True)):
            member_names = [self._names[tensor] for tensor in group]
            self.offer.groups.append((values.saved(settings, f"param_groups.{number}"), member_names))
        for holder, state in optimizer.state().items():
            held = model.held_by(holder)
            for tensor in held:
                if not tensor.is_idle:
                    self.offer.state[self._names[tensor]] = dict(self._entry(tensor, state, len(held) == 1))

    def _entry(self, tensor: LiveTensor, state: Entry, is_alone: bool) -> Iterator[tuple[str, Any]]:
        """One parameter's optimizer state. Its tensors are offered in pieces, and `...` takes their place."""
        name = self._names[tensor]
        is_whole = is_alone and tensor.is_whole
        for key, value in state.items():
            label = f"the optimizer state {key} of {name}"
            is_tensor = isinstance(value, torch.Tensor) and key not in SCALAR_STATE
            value = value.to_dense() if is_tensor and value.is_sparse else value
            if is_tensor and value.shape == tensor.holder.shape:
                self._add((name, key), value, tensor.shape, tensor.pieces)
                yield key, ...
            elif is_tensor and value.dim() and is_whole:
                self._add((name, key), value, *pieces.of_tensor(label, value))
                yield key, ...
            elif is_whole or not (isinstance(value, list | dict) or (is_tensor and value.numel() > 1)):
                yield key, values.saved(value, label)
            else:
                cause = f"{label} is not elementwise, so the ranks' parts of it have no whole"
                raise UnsupportedError(cause, advice="Save without the optimizer, and each rank's state by itself.")


def _names_of_experts(model: LiveModel, rank: int) -> dict[str, str]:
    """The names under which this rank saves its experts: their numbers in the whole model, or else names by rank."""
    names = {name: model.experts.whole_name(name) for name in model.stateful}
    for tensor in model.tensors:
        if model.experts.layer_of(tensor.name) in model.experts.ranks:
            names.update((name, model.experts.whole_name(name)) for name in tensor.names)
        elif tensor.is_expert:
            names.update(zip(tensor.names, tensor.expert_names(rank), strict=True))
    return names


def _with_all_experts(versions: dict[str, Any], model: LiveModel) -> dict[str, Any]:
    """The modules' versions, also under the numbers of the other ranks' experts."""
    all_versions = {}
    for path, version in versions.items():
        for name in model.experts.names_on_all_ranks(join(path, EXTRA_STATE)):
            all_versions[parent(name)] = version
    return all_versions


def _has_no_copies(tensor: torch.Tensor, ranks: int) -> bool:
    """Whether each of the ranks holds another part of it."""
    layout = dtensor_layout(tensor)
    return layout is not None and layout.mesh.size() == ranks and all(map(sharded_dim, layout.placements))


def _checksum(view: torch.Tensor) -> int:
    checksum = 0
    for _, box in tiles(tuple(view.shape), BLOCK_BYTES // view.element_size()):
        checksum = crc32(to_bits(view[index(*box)]).view("u1").data, checksum)
    return checksum


def _sample(view: torch.Tensor) -> tuple[float, ...]:
    """A few evenly spaced values of a piece."""
    steps = torch.linspace(0, view.numel() - 1, _SAMPLE_SIZE, dtype=torch.float64, device="cpu").long()
    picked = view[torch.unravel_index(steps, view.shape)] if view.dim() else view.reshape(1)
    return tuple((picked.real if picked.is_complex() else picked).cpu().double().nan_to_num().tolist())
