"""A batch norm whose running statistics are those of whole batches, though it sees only micro-batches."""

import torch
from torch import nn

from compat._imports import mirror_fairscale
from compat._torch.batch_norm import BatchNorm
from compat.nn._recomputation import is_in_second_run


class DeferredBatchNorm(BatchNorm):
    """Normalises each micro-batch by itself, and updates the running statistics once for every `chunks` of them.

    As in fairscale, the running variance is the biased one.
    """

    running_mean: torch.Tensor
    running_var: torch.Tensor
    num_batches_tracked: torch.Tensor
    sum: torch.Tensor
    sum_squares: torch.Tensor

    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float | None = 0.1, affine: bool = True, chunks: int = 1
    ) -> None:
        super().__init__(num_features, eps, momentum, affine)
        self.chunks = chunks
        self.tracked = 0  # the micro-batches in the sums
        self.counter = 0  # the values of each channel in the sums
        for name in ("sum", "sum_squares"):
            self.register_buffer(name, torch.zeros(num_features))

    @classmethod
    def convert_deferred_batch_norm(cls, module: nn.Module, chunks: int = 1) -> nn.Module:
        """The module, with a deferred batch norm in place of each one that has running statistics."""
        if isinstance(module, DeferredBatchNorm) and module.chunks == chunks:
            return module
        result = module
        if isinstance(module, BatchNorm) and module.track_running_stats:
            result = cls(module.num_features, module.eps, module.momentum, module.affine, chunks)
            result.to(module.running_mean).train(module.training)
            for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
                setattr(result, name, getattr(module, name))
        for name, child in module.named_children():
            result.add_module(name, cls.convert_deferred_batch_norm(child, chunks))
        return result

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.training and not is_in_second_run():
            self._count(input.detach())
        mean, variance = (None, None) if self.training else (self.running_mean, self.running_var)
        return nn.functional.batch_norm(input, mean, variance, self.weight, self.bias, self.training, 0.0, self.eps)

    def _count(self, values: torch.Tensor) -> None:
        """Add a micro-batch to the sums, and update the statistics if it is the batch's last."""
        values = values.to(torch.promote_types(values.dtype, torch.float32))  # float16 squares overflow
        all_but_channels = [0, *range(2, values.dim())]
        self.sum.add_(values.sum(all_but_channels))
        self.sum_squares.add_(values.square().sum(all_but_channels))
        self.counter += values.numel() // values.size(1)
        self.tracked += 1
        if self.tracked == self.chunks:
            self._update_statistics()

    def _update_statistics(self) -> None:
        """Move the running statistics towards those of the summed batch, and clear the sums."""
        self.num_batches_tracked.add_(1)
        weight = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        mean = self.sum / self.counter
        variance = self.sum_squares / self.counter - mean.square()
        for running, latest in ((self.running_mean, mean), (self.running_var, variance)):
            running.mul_(1 - weight).add_(latest * weight)
        self.sum.zero_()
        self.sum_squares.zero_()
        self.counter = self.tracked = 0


mirror_fairscale(__name__)
