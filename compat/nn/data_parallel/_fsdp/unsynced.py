"""The gradients from `no_sync()`, which wait inside torch, where nothing that users do to `.grad` reaches them."""

from collections.abc import Sequence
from typing import Any

import torch

from compat._torch.tensors import write_count


class Unsynced:
    """Notices what becomes of the shards' own gradients while the real ones wait.

    Each starts with a value other than +0.0, if need be with -0.0. So zeroing shows, even through `.data`.
    """

    def __init__(self, parameters: Sequence[Any]) -> None:
        self._parameters = [parameter for parameter in parameters if parameter.numel()]
        for parameter in self._parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            first = _first(parameter.grad)
            first.masked_fill_(first == 0, -0.0)
        self._gradients = [(parameter.grad, write_count(parameter.grad)) for parameter in self._parameters]
        self._weight_counts = [write_count(parameter) for parameter in self._parameters]
        self._expects_load = False

    def cleared(self) -> list[bool]:
        gradients = [parameter.grad for parameter in self._parameters]
        firsts = [_first(gradient) for gradient in gradients if gradient is not None]
        is_marked = iter(_is_not_plain_zero(torch.stack(firsts)).tolist() if firsts else ())
        return [g is None or not (next(is_marked) or _is_not_plain_zero(g).any()) for g in gradients]

    def is_edited(self) -> bool:
        """Whether a gradient was changed, and not to zero."""
        touched = [
            parameter.grad is not gradient or write_count(gradient) != count
            for parameter, (gradient, count) in zip(self._parameters, self._gradients, strict=True)
        ]
        return any(touched) and any(t and not c for t, c in zip(touched, self.cleared(), strict=True))

    def missed_a_step(self) -> bool:
        return not self._expects_load and self._weight_counts != [write_count(p) for p in self._parameters]

    def expect_load(self) -> None:
        """Stop taking changes of the weights for an optimizer's steps."""
        self._expects_load = not self.missed_a_step()


def _first(gradient: torch.Tensor) -> torch.Tensor:
    return gradient[(0,) * gradient.dim()]


def _is_not_plain_zero(values: torch.Tensor) -> torch.Tensor:
    return (values != 0) | values.signbit()
