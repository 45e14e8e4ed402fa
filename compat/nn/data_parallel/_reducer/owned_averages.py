"""Accumulating onto a gradient that has been averaged already, and that only its owner has."""

import weakref
from collections.abc import Iterable

import torch


class OwnedAverages:
    """The averages that this rank holds for all ranks. Parameters are given by their `id`.

    The next pass divides by the number of ranks again. So before anything is added to such a gradient, it is multiplied
    by that number, and stands for the ranks that have dropped theirs.
    """

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._held: dict[int, torch.Tensor] = {}
        self._at_step: dict[int, weakref.ref[torch.Tensor]] = {}  # the gradients when an optimizer stepped
        self._before_bare_pass: dict[int, tuple[weakref.ref[torch.Tensor], torch.Tensor]] = {}  # gradient and copy

    def holds(self, key: int) -> torch.Tensor | None:
        """The parameter, if its `.grad` is an average."""
        return self._held.get(key)

    def hold(self, parameters: Iterable[torch.Tensor]) -> None:
        self._before_bare_pass = {}
        for parameter in parameters:
            self._held[id(parameter)] = parameter
            self._at_step.pop(id(parameter), None)

    def note_step(self) -> None:
        """Remember the gradients. A `.grad` assigned before the step edits the average, and a later one starts anew."""
        for key, parameter in self._held.items():
            if parameter.grad is not None and key not in self._at_step:
                self._at_step[key] = weakref.ref(parameter.grad)

    def note_bare_pass(self, key: int) -> None:
        """Prepare for a gradient that is not averaged. A step may come next, so the average must stay as it is."""
        gradient = self._held[key].grad
        if gradient is None:
            del self._held[key]
        elif key not in self._before_bare_pass:
            self._before_bare_pass[key] = weakref.ref(gradient), gradient.detach().clone()

    def forget_all(self) -> None:
        self._held, self._before_bare_pass = {}, {}

    def forget_cleared(self) -> None:
        self._held = {key: parameter for key, parameter in self._held.items() if parameter.grad is not None}

    @torch.no_grad()
    def make_local(self, key: int) -> None:
        """Turn the parameter's average, if it holds one, into this rank's term of the next."""
        parameter, before_bare_pass = self._held.pop(key, None), self._before_bare_pass.pop(key, None)
        if parameter is None or parameter.grad is None:
            return
        gradient = parameter.grad
        if key in self._at_step and self._at_step[key]() is not gradient:
            return
        if before_bare_pass is None:
            gradient.mul_(self._ranks)
            return
        gradient_then, average = before_bare_pass  # the rest of the gradient is this rank's own, and counts once
        if gradient_then() is gradient and gradient.any():
            gradient.add_(average, alpha=self._ranks - 1)
