"""Accumulating onto a gradient that has been averaged already, and that only its owner has."""

import functools
import weakref
from collections.abc import Iterable

import torch
from torch.utils.hooks import RemovableHandle

from compat._torch.optimizer_wrapper import pass_accumulates_into
from compat.nn.data_parallel._reducer.hooks import weakly


class OwnedAverages:
    """The averages that this rank holds for all ranks.

    The next pass divides by the number of ranks again. So before anything is added to such a gradient, it is multiplied
    by that number, and stands for the ranks that have dropped theirs.
    """

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._held: dict[int, torch.Tensor] = {}  # the parameters, by their id
        self._at_step: dict[int, weakref.ref[torch.Tensor]] = {}  # their gradients when an optimizer stepped

    def watch(self, parameter: torch.Tensor) -> RemovableHandle:
        return parameter.register_hook(functools.partial(weakly(self._before_gradient), id(parameter)))

    def hold(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            self._held[id(parameter)] = parameter
            self._at_step.pop(id(parameter), None)

    def note_step(self) -> None:
        """Remember the gradients. Another `.grad` was an edit of the average until now, and is a new start from now."""
        for key, parameter in self._held.items():
            if parameter.grad is not None and key not in self._at_step:
                self._at_step[key] = weakref.ref(parameter.grad)

    def forget_all(self) -> None:
        self._held = {}

    def forget_cleared(self) -> None:
        self._held = {key: parameter for key, parameter in self._held.items() if parameter.grad is not None}

    def make_local(self, key: int) -> None:
        """Turn the average of the parameter with this id, if it holds one, into this rank's term of the next."""
        parameter = self._held.pop(key, None)
        if parameter is None or (gradient := parameter.grad) is None:
            return
        if key not in self._at_step or self._at_step[key]() is gradient:
            with torch.no_grad():
                gradient.mul_(self._ranks)

    def _before_gradient(self, key: int, _: torch.Tensor | None) -> None:
        parameter = self._held.get(key)
        if parameter is not None and parameter.requires_grad and pass_accumulates_into(parameter):
            self.make_local(key)
