"""torch has no mixture of experts, only the exchange between ranks. This layer has fairscale's routing and names.

Each rank has its own expert, so keep `experts` out of the data-parallel wrapper, with `ignored_params` of
`fully_shard`.
"""

import torch
import torch.distributed as dist
from fairscale.nn.moe import MOELayer, Top2Gate
from fairscale.nn.moe.top2gate import top2gating
from torch import nn
from torch.distributed.nn.functional import all_to_all_single
from torch.nn.functional import one_hot
from toy import batch


def route(logits):
    """The balancing loss, and each token's weight in each slot of each expert. A token without a slot is dropped."""
    tokens, experts = logits.shape
    slots, scores = 2 * tokens // experts, logits.softmax(dim=1)
    best = one_hot(scores.argmax(dim=1), experts)
    noisy = logits + torch.distributions.Gumbel(0.0, 1.0).sample(logits.shape)
    second = one_hot(noisy.masked_fill(best.bool(), -torch.inf).argmax(dim=1), experts)
    choices = torch.stack([best, second])
    places = choices.flatten(0, 1).cumsum(dim=0).view_as(choices) - 1
    kept = scores * choices * (places < slots)
    kept = kept / kept.sum(dim=(0, 2), keepdim=True).clamp(min=torch.finfo(kept.dtype).eps)
    weights = (kept.unsqueeze(-1) * one_hot(places.clamp(0, slots - 1), slots)).sum(dim=0)
    return (scores.mean(dim=0) * best.float().mean(dim=0)).mean(), weights


class Experts(nn.Module):
    def __init__(self, width, expert):
        super().__init__()
        self.gate = nn.ModuleDict({"wg": nn.Linear(width, dist.get_world_size(), bias=False)})
        self.experts = nn.ModuleList([expert])

    def forward(self, inputs):
        tokens = inputs.flatten(0, 1)
        self.balancing_loss, weights = route(self.gate.wg(tokens))
        work = torch.einsum("tes,tf->esf", (weights > 0).to(tokens.dtype), tokens).contiguous()
        answers = self.experts[0](all_to_all_single(torch.empty_like(work), work))
        answers = all_to_all_single(torch.empty_like(answers), answers)
        return torch.einsum("tes,esf->tf", weights, answers).view_as(inputs)


def own_expert():
    torch.manual_seed(dist.get_rank())
    return nn.Linear(8, 8)


def gradients_of(layer):
    return {name: parameter.grad for name, parameter in layer.named_parameters()}


def before():
    expert = own_expert()
    layer = MOELayer(Top2Gate(8, num_experts=dist.get_world_size()), expert)
    (layer(batch(0).view(2, 2, 8)).square().mean() + layer.l_aux).backward()
    return gradients_of(layer), top2gating(batch(1).view(8, 4) + torch.tensor([3, 0, 0, 0]))[:2]


def after():
    layer = Experts(8, own_expert())
    (layer(batch(0).view(2, 2, 8)).square().mean() + layer.balancing_loss).backward()
    return gradients_of(layer), route(batch(1).view(8, 4) + torch.tensor([3, 0, 0, 0]))
