"""torch has no AdaScale. This is its gain with fairscale's defaults, for one group under DistributedDataParallel.

Multiply the learning rate by it for one step. Save `Gain.averages` with the optimizer's state.
"""

import torch
import torch.distributed as dist
from fairscale.optim import AdaScale, AdaScaleWrapper
from torch.nn.parallel import DistributedDataParallel
from toy import loss_of, network, weights_of


class Gain:
    """Measures how noisy the gradients are. Each loss has to be divided by `passes`, the backward passes in a step."""

    def __init__(self, parameters, passes):
        self.parameters, self.passes = list(parameters), passes
        self.batches = passes * dist.get_world_size()
        self.averages = torch.zeros(2, dtype=torch.float64)  # their common bias cancels in the gain
        self.apart = torch.zeros(())
        for parameter in self.parameters:
            parameter.register_hook(self.note)

    def note(self, gradient):
        self.apart += (gradient * self.passes).square().sum().cpu()

    def after_last_pass(self):
        dist.all_reduce(self.apart)
        together = sum(parameter.grad.square().sum().item() for parameter in self.parameters)
        variance = (self.apart.item() - together * self.batches) / (self.batches - 1)
        latest = [max(together - variance / self.batches, 0), max(variance, 1e-6)]
        self.averages.lerp_(self.averages.new_tensor(latest), min(self.batches / 1000, 1))
        self.apart.zero_()
        square, variance = self.averages.tolist()
        return (variance + square) / (variance / self.batches + square)


def before():
    model, gains = DistributedDataParallel(network()), []
    optimizer = AdaScaleWrapper(model.parameters(), optim_cls=torch.optim.SGD, lr=0.1)
    optimizer.unhook()
    optimizer = AdaScale(torch.optim.SGD(model.parameters(), lr=0.1), is_scaled_loss=False)
    optimizer.set_num_gradients_to_accumulate(2)
    optimizer.set_scale(4, update_estimate=False)
    for index in (0, 2, 4):
        optimizer.zero_grad()
        with model.no_sync():
            loss_of(model, index).backward()
        loss_of(model, index + 1).backward()
        optimizer.scale_grad_by_num_grads_to_accum()
        gains.append(float(optimizer.gain()))
        optimizer.step()
    return weights_of(model), gains


def after():
    model, gains = DistributedDataParallel(network()), []
    optimizer, gain = torch.optim.SGD(model.parameters(), lr=0.1), Gain(model.parameters(), passes=2)
    for index in (0, 2, 4):
        optimizer.zero_grad()
        with model.no_sync():
            (loss_of(model, index) / 2).backward()
        (loss_of(model, index + 1) / 2).backward()
        gains.append(gain.after_last_pass())
        optimizer.param_groups[0]["lr"] = 0.1 * gains[-1]
        optimizer.step()
    return weights_of(model), gains
