"""The parameters that users see: one rank's padded part of each unit."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from compat._torch.modules import own_parameters
from compat.checkpoint.errors import listing
from compat.checkpoint.layouts.fsdp import Member, Unit, shard_padding, shard_size
from compat.checkpoint.layouts.names import FSDP_CHILD, join, unwrapped
from compat.nn.data_parallel._fsdp.groups import Groups
from compat.nn.misc._packing import Packing, Slot, parameter_slots
from compat.nn.misc.flatten_params_wrapper import FlattenParamsWrapper

# Parameters whose values went into a flat one. Meeting one again means that a tie crosses wrappers.
_flattened: WeakTensorKeyDictionary = WeakTensorKeyDictionary()


def cut(pieces: Sequence[torch.Tensor], world_size: int, rank: int) -> torch.Tensor:
    """One rank's padded shard of tensors laid end to end, without building the whole."""
    size = shard_size(sum(piece.numel() for piece in pieces), world_size)
    shard = pieces[0].new_zeros(size)
    offset = -rank * size  # of the next piece, within the shard
    for piece in pieces:
        start, stop = max(offset, 0), min(offset + piece.numel(), size)
        if start < stop:
            shard[start:stop] = piece.detach().reshape(-1)[start - offset : stop - offset]
        offset += piece.numel()
    return shard


@dataclass(eq=False)
class Shard:
    """A sharded parameter, and the places where the model expects the parameters that it is made of."""

    parameter: Any
    packing: Packing
    flattener: FlattenParamsWrapper | None  # holds the parameter if it is flat; otherwise it stays in its module
    is_borrowed: bool = False  # tied to a parameter that another wrapper owns

    @property
    def numel(self) -> int:
        """The number of elements of the whole unit, without padding."""
        return sum(self.packing.numels)

    @property
    def key(self) -> str:
        """The shard's key in its wrapper's local state dict."""
        return "flat_param_0" if self.flattener else unwrapped(self.packing.owners[0].name)

    def unit(self, path: str, groups: Groups) -> Unit:
        """The unit as the checkpoint code describes it, for a wrapper at `path`."""
        pairs = zip(self.packing.owners, self.packing.shapes, strict=True)
        members = tuple(Member(join(path, unwrapped(slot.name)), tuple(shape)) for slot, shape in pairs)
        return Unit(join(path, self.key), members, shard_padding(self.numel, groups.size, groups.rank))

    def registered(self) -> Any:
        """What the model now holds in the parameter's place."""
        if self.flattener:
            return self.flattener.flat_param
        slot = self.packing.owners[0]
        return dict(own_parameters(slot.module).items()).get(slot.attribute)  # a script module's table has no get()

    def mark(self, groups: Groups) -> None:
        """Give the parameter the attributes by which others know it for a shard."""
        # Frameworks read these: the presence of the first decides whether a norm is summed across ranks.
        self.parameter._is_sharded = groups.size > 1
        self.parameter._shard_count = groups.size  # for AdaScale
        self.parameter._orig_size = torch.Size([self.numel]) if self.flattener else self.packing.shapes[0]

    def show(self, views: Sequence[torch.Tensor]) -> None:
        """Let the model compute with whole parameters."""
        if self.flattener:
            self.packing.attach(views)
        else:
            vars(views[0]).update(vars(self.parameter))  # models keep settings on their parameters
            self.packing.register(views)

    def hide(self) -> None:
        """Give the model the shard back, or placeholders for the parameters in a flat one."""
        if self.flattener:
            self.flattener._rest()
        else:
            self.packing.register([self.parameter])

    @contextlib.contextmanager
    def opened(self, whole: torch.Tensor, groups: Groups, *, write_back: bool) -> Iterator[None]:
        """Give the model ordinary parameters over `whole`, and afterwards keep this rank's part of them."""
        shard_values = self.parameter.data
        with contextlib.ExitStack() as stack:
            if self.flattener:
                stack.enter_context(self.flattener.unflatten_params([whole[: self.numel]]))
            else:
                self.parameter.data = self.packing.split(whole)[0]
                stack.callback(setattr, self.parameter, "data", shard_values)
                stack.callback(self.hide)
            try:
                yield
            finally:
                if write_back:
                    edited = cut(self._edited_parameters(), groups.size, groups.rank)
                    shard_values.copy_(edited.view_as(shard_values))

    def _edited_parameters(self) -> list[torch.Tensor]:
        """The whole parameters as the modules now hold them, because users also assign new tensors there."""
        parameters = self.packing.registered()
        for parameter, shape, slot in zip(parameters, self.packing.shapes, self.packing.owners, strict=True):
            if parameter.shape != shape:
                raise ValueError(f"{slot.name} is sharded, so its shape cannot change from {list(shape)}")
        return parameters


Views = dict[Shard, list[torch.Tensor]]  # for each shard, the whole parameters of its unit


def unclaimed_parameters(module: nn.Module) -> list[nn.Parameter]:
    """The parameters that no wrapper has sharded yet."""
    return [parameter for parameter in module.parameters() if not hasattr(parameter, "_is_sharded")]


def warn_of_late_parameters(wrapper: nn.Module) -> None:
    """Warn of trainable parameters that were added after wrapping."""
    late_names = []
    for name, parameter in wrapper.named_parameters():
        if parameter.requires_grad and not hasattr(parameter, "_is_sharded"):
            late_names.append(unwrapped(name))
    if listed := listing(late_names):
        warnings.warn(
            f"{listed}: added after wrapping. As in fairscale, the gradients are not averaged, so the ranks' copies "
            "train apart. Add parameters before wrapping, or give the new module a wrapper of its own.",
            stacklevel=2,
        )


def shard_module(
    module: nn.Module, groups: Groups, *, flatten: bool, from_first_rank: bool
) -> tuple[FlattenParamsWrapper, list[Shard]]:
    """Shard the parameters of `module` that no wrapper owns yet."""
    parameters = unclaimed_parameters(module)
    slots: dict[nn.Parameter, list[tuple[nn.Parameter, Slot]]] = {}
    for parameter, slot in parameter_slots(module):
        if FSDP_CHILD not in slot.name.split(".") or not hasattr(parameter, "_is_sharded"):
            slots.setdefault(parameter, []).append((parameter, slot))
    _warn_of_broken_ties(slots[parameter][0][1].name for parameter in parameters if parameter in _flattened)
    borrowed = []
    for parameter, places in slots.items():
        if hasattr(parameter, "_is_sharded"):
            borrowed.append(_borrow(parameter, Packing.of(places), groups))

    flattener = FlattenParamsWrapper(module, [parameters if flatten else []])
    flattener._is_inside_fsdp = True
    if flatten:
        _flattened.update(dict.fromkeys(parameters))
        shards = [Shard(flat, flattener._packings[0], flattener) for flat in flattener.flat_params]
    else:
        shards = [Shard(parameter, Packing.of(slots[parameter]), None) for parameter in parameters]
    for shard in shards:
        if from_first_rank:
            groups.copy_from_first_rank([shard.parameter])
        whole = shard.parameter.data
        shard.parameter.data = cut([whole], groups.size, groups.rank) if groups.size > 1 else whole.contiguous()
        shard.parameter.grad = None
        shard.mark(groups)
        shard.hide()
    return flattener, shards + borrowed


def _borrow(parameter: Any, packing: Packing, groups: Groups) -> Shard:
    """The shard for a second wrapper's use of a parameter that is sharded already."""
    shard = Shard(parameter, Packing([parameter._orig_size], packing.owners, packing.aliases), None, is_borrowed=True)
    if parameter._is_sharded != (groups.size > 1) or parameter.numel() != shard_size(shard.numel, groups.size):
        raise ValueError(f"{shard.key} is tied to a parameter of a wrapper with another process group")
    return shard


def _warn_of_broken_ties(names: Iterable[str]) -> None:
    if listed := listing(names):
        warnings.warn(
            f"{listed}: tied to a parameter that another wrapper has flattened. As in fairscale, the two now train "
            "apart. To keep the tie, put both in one wrapper, or give the first flatten_parameters=False.",
            stacklevel=5,
        )
