"""Parameters laid end to end in one vector, and the attributes through which modules reach them."""

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from compat._torch.modules import own_parameters
from compat.checkpoint.descriptions.protocol import keep_marks
from compat.checkpoint.layouts.names import join
from compat.nn.misc._placeholder import Placeholder


class Slot(NamedTuple):
    """A place in a model that holds a parameter."""

    module: nn.Module
    attribute: str
    name: str  # from the wrapped module down


def parameter_slots(root: nn.Module) -> Iterator[tuple[nn.Parameter, Slot]]:
    """Every place that holds a parameter, in the model's order. A tied parameter has several."""
    for path, module in root.named_modules():
        for attribute, parameter in own_parameters(module).items():
            if parameter is not None:
                yield parameter, Slot(module, attribute, join(path, attribute))


@dataclass
class Packing:
    """The shapes of the parameters in one vector, and their places in the model. It never changes."""

    shapes: list[torch.Size] = field(default_factory=list)
    owners: list[Slot] = field(default_factory=list)  # each parameter's first place
    aliases: list[tuple[int, Slot]] = field(default_factory=list)  # further places, with the parameter's index
    _placeholders: dict[tuple[object, ...], list[torch.Tensor]] = field(default_factory=dict)

    def __reduce__(self) -> tuple[object, ...]:
        return Packing, (self.shapes, self.owners, self.aliases)

    @classmethod
    def of(cls, slots: Collection[tuple[nn.Parameter, Slot]]) -> "Packing":
        """The packing of these parameters, in the order of their first places."""
        owners, aliases = [], []
        indices: dict[nn.Parameter, int] = {}
        for parameter, slot in slots:
            keep_marks(slot.module, slot.attribute, parameter)
            if parameter in indices:
                aliases.append((indices[parameter], slot))
            else:
                indices[parameter] = len(indices)
                owners.append(slot)
        return cls([parameter.shape for parameter in indices], owners, aliases)

    @functools.cached_property
    def numels(self) -> list[int]:
        return [shape.numel() for shape in self.shapes]

    @functools.cached_property
    def places(self) -> list[tuple[int, Slot]]:
        """Every place of a parameter, after that parameter's index."""
        return [*enumerate(self.owners), *self.aliases]

    def split(self, whole: torch.Tensor) -> list[torch.Tensor]:
        """Each parameter as a view of `whole`, which may end in padding."""
        sizes = self.numels
        padding = whole.numel() - sum(sizes)
        if len(sizes) == 1:  # unlike the results of `split`, this view may be changed in place
            return [(whole[: sizes[0]] if padding else whole).view(self.shapes[0])]
        pieces = whole.split([*sizes, padding])
        return [piece.view(shape) for piece, shape in zip(pieces, self.shapes, strict=False)]

    def slice(self, whole: torch.Tensor) -> list[torch.Tensor]:
        """Each parameter as a view that stays usable after a step. Its backward pass is slower than with `split`."""
        spans = itertools.pairwise(itertools.accumulate(self.numels, initial=0))
        with torch.inference_mode(False), torch.enable_grad():
            return [whole[start:stop].view(shape) for (start, stop), shape in zip(spans, self.shapes, strict=True)]

    def placeholders(self, shard: torch.Tensor) -> list[torch.Tensor]:
        """Stand-ins without values for the parameters, which are otherwise like `shard`."""
        kind = (shard.dtype, shard.device, shard.requires_grad)
        if kind not in self._placeholders:
            pairs = zip(self.owners, self.shapes, strict=True)
            self._placeholders[kind] = [Placeholder(slot.name, shape, shard) for slot, shape in pairs]
        return self._placeholders[kind]

    def registered(self) -> list[torch.Tensor]:
        """The tensors that the modules now hold as these parameters."""
        return [own_parameters(slot.module)[slot.attribute] for slot in self.owners]

    def register(self, tensors: Sequence[torch.Tensor]) -> None:
        """Put the tensors in place as parameters."""
        for index, slot in self.places:
            vars(slot.module).pop(slot.attribute, None)
            own_parameters(slot.module)[slot.attribute] = tensors[index]

    def attach(self, tensors: Sequence[torch.Tensor]) -> None:
        """Put the tensors in place as plain attributes, which `parameters()` does not list."""
        self.check_unreplaced()
        for index, slot in self.places:
            vars(slot.module)[slot.attribute] = tensors[index]

    def unregister(self) -> None:
        """Take the parameters out of their modules."""
        for _, slot in self.places:
            if slot.attribute in own_parameters(slot.module):
                del own_parameters(slot.module)[slot.attribute]

    def check_unreplaced(self) -> None:
        """Raise if a module was given a new parameter in the place of a flattened one."""
        for _, slot in self.places:
            if slot.attribute in own_parameters(slot.module):
                raise RuntimeError(
                    f"{slot.name} was replaced after it was flattened. Replace it before wrapping, "
                    "or change its values inside `with model.summon_full_params():`."
                )
