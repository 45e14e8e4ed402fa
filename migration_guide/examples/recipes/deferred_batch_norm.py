"""DeferredBatchNorm becomes a batch norm that collects its micro-batches, and updates its statistics once for all."""

import torch
from fairscale.nn.pipe.batchnorm import DeferredBatchNorm
from torch import nn
from toy import batch


class WholeBatchNorm(nn.BatchNorm1d):
    """Its files lack fairscale's `sum` and `sum_squares`, which are zero between two steps."""

    def __init__(self, features, chunks):
        super().__init__(features)
        self.chunks, self.seen = chunks, []

    def forward(self, inputs):
        if not self.training:
            return super().forward(inputs)
        self.seen.append(inputs.detach().movedim(1, -1).flatten(0, -2))
        if len(self.seen) == self.chunks:
            variance, mean = torch.var_mean(torch.cat(self.seen), dim=0, correction=0)  # biased, as on fairscale
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance, self.momentum)
            self.seen.clear()
        return nn.functional.batch_norm(inputs, None, None, self.weight, self.bias, training=True, eps=self.eps)


def outputs_of(norm):
    in_training = [norm(batch(index)).detach() for index in range(4)]
    return in_training, norm.eval()(batch(4)).detach()


def before():
    return outputs_of(DeferredBatchNorm(8, chunks=2))


def after():
    return outputs_of(WholeBatchNorm(8, chunks=2))
