"""A live model as the plain model's tensors, each with the pieces of it that this rank holds."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from compat._torch.fsdp1 import fsdp1_members, is_fsdp1
from compat._torch.modules import module_version, own_parameters, own_state
from compat.checkpoint.combining.replicas import expert_name
from compat.checkpoint.descriptions.plain_model import ModelParameter, PlainModel
from compat.checkpoint.descriptions.protocol import LiveShard, LiveSplit, is_sharded, shards_of
from compat.checkpoint.errors import UnsupportedError, listing
from compat.checkpoint.layouts.names import EXTRA_STATE, is_within, join, leaf, parent
from compat.checkpoint.live.view import marked_splits, pieces, wrappers
from compat.checkpoint.live.view.experts import LiveExperts
from compat.checkpoint.live.view.pieces import LivePiece
from compat.checkpoint.tensors.boxes import Shape


@dataclass(eq=False)
class LiveTensor:
    """One parameter or buffer of the plain model, and the place where this rank keeps its pieces of it."""

    holder: torch.Tensor  # what the optimizer sees; a flat one holds several of these
    shape: Shape  # of the whole
    pieces: list[LivePiece]
    names: list[str] = field(default_factory=list)  # more than one for a tie
    is_parameter: bool = True
    is_flattened: bool = False  # its holder is not at its place among the model's parameters
    is_hidden: bool = False  # a wrapper manages its place in the module
    is_idle: bool = False  # FSDP1 gives no gradient to a parameter on a rank that has none of it
    split: LiveSplit | None = None
    wrapper: str | None = None  # the path of the FSDP shim that owns it
    is_expert: bool = False

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def is_whole(self) -> bool:
        """Whether the holder, a plain tensor or a DTensor, is this tensor and no other."""
        return tuple(self.holder.shape) == self.shape

    def expert_names(self, rank: int) -> list[str]:
        """The names that `keep_experts` gives one rank's values."""
        return [] if self.wrapper is None else [expert_name(name, self.wrapper, rank) for name in self.names]


class LiveModel:
    """A running model as this rank sees it: its `LiveTensor`s and its modules, under the plain model's names."""

    def __init__(self, model: nn.Module, optimizer: Any, tensor_parallel_group: dist.ProcessGroup | None) -> None:
        wrappers.reshard(model)
        self._tensor_parallel_group = tensor_parallel_group
        self._groups_by_holder = {} if tensor_parallel_group is None else wrappers.groups_by_holder(model, optimizer)
        self.named: dict[str, LiveTensor] = {}  # in the plain model's order
        self.stateful: dict[str, nn.Module] = {}  # the modules with `get_extra_state`, by its key
        self.versions: dict[str, Any] = {}
        self.paddings: list[torch.Tensor] = []
        self._modules = list(wrappers.plain_modules(model))
        self.modules = dict(self._modules)  # without the wrappers
        self.wrappers = [module for path, module in self._modules if self.modules[path] is not module]
        self.holder_order = {id(holder): index for index, holder in enumerate(model.parameters())}
        self._expert_paths: list[str] = []
        self._by_holder: dict[int, list[LiveTensor]] = {}
        self._hidden: dict[str, dict[str, LiveTensor]] = {}  # what wrappers took out of modules, by path and attribute
        for path, module in self._modules:
            self._note_wrapper(path, module)
        for path, module in self._modules:
            self._add_module(path, module, self._hidden.get(path, {}) if self.modules[path] is module else {})
        self.tensors = list(dict.fromkeys(self.named.values()))
        self._require_values()
        self.experts = LiveExperts(self.modules, {name: tensor.shape for name, tensor in self.named.items()})

    def held_by(self, holder: torch.Tensor) -> list[LiveTensor]:
        """The tensors that lie in a parameter or buffer of the wrapped model. A flat parameter holds several."""
        return self._by_holder.get(id(holder), [])

    def plain(self, groups: list[list[str]] | None, group_settings: list[dict[str, Any]]) -> PlainModel:
        """The description of this rank's model that the readers take, with the optimizer's groups if there is one."""
        parameters, buffers = {}, {}
        for name, tensor in self.named.items():
            if tensor.is_parameter:
                parameters[name] = ModelParameter(tensor.shape, tensor.holder.requires_grad, tensor.name)
            else:
                buffers[name] = tensor.shape
        return PlainModel(parameters, buffers, [*self.named, *self.stateful], groups, group_settings, must_match=False)

    def on_one_gpu(self, plain: PlainModel) -> PlainModel:
        """The plain model with all ranks' experts."""
        experts = self.experts
        if not experts.ranks:
            return plain
        parameters: dict[str, ModelParameter] = {}
        for name, parameter in plain.parameters.items():
            owners = itertools.cycle(experts.names_on_all_ranks(parameter.owner))
            parameters |= {whole: parameter._replace(owner=next(owners)) for whole in experts.names_on_all_ranks(name)}
        buffers: dict[str, Shape] = {}
        for name, shape in plain.buffers.items():
            buffers |= dict.fromkeys(experts.names_on_all_ranks(name), shape)
        ordered = {name: parameters[name] for name in experts.on_one_gpu(list(plain.parameters))}
        groups = None if plain.groups is None else list(map(experts.on_one_gpu, plain.groups))
        return replace(plain, parameters=ordered, buffers=buffers, order=experts.on_one_gpu(plain.order), groups=groups)

    def _note_wrapper(self, path: str, module: Any) -> None:
        """If a module is a wrapper that has taken parameters out of the modules inside it, note where those belong."""
        if is_sharded(module):
            for shard in shards_of(module, path):
                self._note_shard(path, shard)
        elif is_fsdp1(module):
            self._note_fsdp1(path, module)
        elif hasattr(type(module), "unflatten_params") and not all(map(self.held_by, module.flat_params)):
            self._note_flattened(path, module)

    def _hide(self, holder: torch.Tensor, members: list[tuple[LiveTensor, list[str]]]) -> None:
        """Note the tensors in a wrapper's holder, each with its names.

        A wrapper that is registered twice comes twice, and its tensors then get further names.
        """
        known = self._by_holder.setdefault(id(holder), [tensor for tensor, _ in members])
        for tensor, (_, names) in zip(known, members, strict=True):
            tensor.is_hidden = True
            for name in names:
                self._hidden.setdefault(parent(name), {})[leaf(name)] = tensor

    def _note_shard(self, path: str, shard: LiveShard) -> None:
        first, last = shard.span
        if shard.expert:
            self._expert_paths.append(path)
        members = []
        for member, start, stop in shard.unit.spans():
            begin, end = max(start, first), min(stop, last)
            tensor = LiveTensor(
                shard.parameter,
                member.shape,
                pieces.of_span(member.shape, begin - start, end - start, begin - first),
                is_flattened=shard.unit.key != member.name,
                wrapper=path,
                is_expert=shard.expert,
            )
            names = [member.name, *(alias for owner, alias in shard.ties if owner == member.name)]
            members.append((tensor, list(map(wrappers.plain_name, names))))
        self._hide(shard.parameter, members)
        self.paddings.append(shard.parameter.detach().view(-1)[last - first :])

    def _note_fsdp1(self, path: str, module: nn.Module) -> None:
        paths: dict[int, list[str]] = {}
        for inner_path, inner in wrappers.plain_modules(module, path):
            paths.setdefault(id(inner), []).append(inner_path)
        for _, group in itertools.groupby(fsdp1_members(module), key=lambda member: id(member.holder)):
            members = []
            for member in group:
                names: list[str] = []
                for inner, attribute in member.places:
                    names += [join(inner_path, attribute) for inner_path in paths[id(inner)]]
                local_pieces = pieces.of_span(member.shape, member.start, member.stop, member.local_start)
                shape, held = pieces.in_mesh(names[0], member.shape, local_pieces, member.layout)
                is_idle = not member.is_flattened and not held
                tensor = LiveTensor(member.holder, shape, held, is_flattened=member.is_flattened, is_idle=is_idle)
                members.append((tensor, names))
            self._hide(members[0][0].holder, members)

    def _note_flattened(self, path: str, module: Any) -> None:
        """Note the parameters of a FlattenParamsWrapper that is not inside FSDP."""
        flats = module.flat_params
        views: dict[torch.Tensor, list[str]] = {}
        with module.unflatten_params():
            for name, view in module.module.named_parameters(remove_duplicate=False):
                views.setdefault(view, []).append(join(path, wrappers.plain_name(name)))
        for flat in flats:
            members = []
            for view, names in views.items():
                if view.untyped_storage().data_ptr() == flat.untyped_storage().data_ptr():
                    start = int(view.storage_offset() - flat.storage_offset())
                    held = pieces.of_span(tuple(view.shape), 0, view.numel(), start)
                    members.append((LiveTensor(flat, tuple(view.shape), held, is_flattened=True), names))
            self._hide(flat, members)

    def _add_module(self, path: str, module: nn.Module, hidden: dict[str, LiveTensor]) -> None:
        self.versions[path] = {"version": module_version(module)}
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            self.stateful[join(path, EXTRA_STATE)] = module
        splits = marked_splits.splits_of(module, self._tensor_parallel_group)
        for attribute, tensor in self._tensors_of(path, module, hidden):
            name = join(path, attribute)
            if attribute in splits and not tensor.names:
                if groups := self._groups_by_holder.get(id(tensor.holder)):
                    marked_splits.require_other_ranks(name, splits[attribute], groups)
                _widen(name, tensor, splits[attribute])
            if self.named.setdefault(name, tensor) is tensor:
                tensor.names.append(name)

    def _tensors_of(
        self, path: str, module: nn.Module, hidden: dict[str, LiveTensor]
    ) -> Iterator[tuple[str, LiveTensor]]:
        """A module's tensors by attribute, without those of its children, and with those that a wrapper took out."""
        parameters = own_parameters(module)
        yield from ((attribute, tensor) for attribute, tensor in hidden.items() if attribute not in parameters)
        for attribute, holder in own_state(module).items():
            if attribute in hidden:
                yield attribute, hidden[attribute]
                continue
            if id(holder) not in self._by_holder:
                tensor = self._unwrapped_tensor(path, attribute, holder, is_parameter=attribute in parameters)
                self._by_holder[id(holder)] = [tensor]
            yield from ((attribute, tensor) for tensor in self.held_by(holder) if not tensor.is_flattened)

    def _unwrapped_tensor(self, path: str, attribute: str, holder: torch.Tensor, *, is_parameter: bool) -> LiveTensor:
        """A plain tensor or a DTensor that is still at its place in its module."""
        name = join(path, attribute)
        _require_dense(name, holder)
        shape, held = pieces.of_tensor(name, holder)
        expert = next((wrapper for wrapper in reversed(self._expert_paths) if is_within(path, wrapper)), None)
        return LiveTensor(holder, shape, held, is_parameter=is_parameter, wrapper=expert, is_expert=expert is not None)

    def _require_values(self) -> None:
        if empty := [tensor.name for tensor in self.tensors if pieces.local_values(tensor.holder).is_meta]:
            advice = "Call model.to_empty(device=...) first, and build the optimizer after that."
            raise UnsupportedError(f"the model is on the meta device: {listing(empty)}", advice=advice)


def _require_dense(name: str, tensor: torch.Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise UnsupportedError(f"{name} has no shape yet", advice="Run a forward pass first.")
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise UnsupportedError(f"{name} is not a dense tensor", advice="Make it dense, or a non-persistent buffer.")


def _widen(name: str, tensor: LiveTensor, place: LiveSplit) -> None:
    """Make a tensor that stands for one model-parallel rank's part stand for the whole."""
    split_dim, blocks = place.split
    if not 0 <= split_dim < len(tensor.shape) or place.split.units < 1 or tensor.shape[split_dim] % place.split.units:
        cause = f"{name} is {list(tensor.shape)}, which cannot be split on dim {split_dim} with a stride of {blocks}"
        raise UnsupportedError(cause, advice="Correct its partition_dim and partition_stride.")
    shape = list(tensor.shape)
    shape[split_dim] *= place.size
    held = [[range(size)] for size in shape]
    held[split_dim] = place.ranges(shape[split_dim])
    tensor.shape, tensor.pieces, tensor.split = tuple(shape), pieces.widened(tensor.pieces, held), place
