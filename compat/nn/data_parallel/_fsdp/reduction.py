"""Averaging gradients with fairscale's arithmetic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from compat._torch.distributed import reduce_scatter
from compat.nn.data_parallel._fsdp.groups import Groups


@dataclass
class Divisors:
    """What gradients are divided by before and after their sum, so that float16 neither overflows nor underflows."""

    before: float
    after: float

    @classmethod
    def averaging(cls, ranks: int, before: float | None) -> "Divisors":
        """The divisors of a mean. Unless it is given, the first is a power of two near the root of `ranks`."""
        if not before:
            before = 1.0
            while ranks % before == 0 and before * before < ranks:
                before *= 2
        return cls(before, ranks / before)

    @property
    def total(self) -> float:
        return max(self.before, 1) * max(self.after, 1)  # fairscale skips a factor below 1


class DividingReduceScatter:
    """torch's `ReduceScatter` interface, with fairscale's two divisions and its separate group."""

    def __init__(self, groups: Groups, divisors: Divisors) -> None:
        self._groups, self._divisors = groups, divisors

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: Any) -> None:
        before, after = max(self._divisors.before, 1), max(self._divisors.after, 1)
        # Outside float16's narrow range, a power of two can wait for the sum, which is smaller, and change no bit.
        if input_tensor.dtype != torch.float16 and math.log2(before).is_integer():
            before, after = 1, before * after
        if before > 1:
            input_tensor.div_(before)
        if input_tensor.device.type == "cpu":
            # gloo's reduce-scatter is an all-reduce: it sends twice as much, and rounds 16 bits after each addition.
            parts = torch.empty_like(input_tensor)
            dist.all_to_all_single(parts, input_tensor, group=self._groups.reduce_scatter)
            torch.sum(parts.view(self._groups.size, -1), dim=0, out=output_tensor)
        else:
            reduce_scatter(output_tensor, input_tensor, group=self._groups.reduce_scatter)
        if after > 1:
            output_tensor.div_(after)
