"""The gate of GShard (Lepikhin et al., 2020, algorithm 1), which sends each token to two experts."""

import math

import torch
from torch import nn

from compat._imports import mirror_fairscale

_Routing = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class Top2Gate(nn.Module):
    """Scores tokens with the linear layer `wg`, and routes them by `top2gating`. `num_experts` counts all ranks'."""

    def __init__(self, model_dim: int, num_experts: int) -> None:
        super().__init__()
        self.wg = nn.Linear(model_dim, num_experts, bias=False)

    def forward(self, input: torch.Tensor) -> _Routing:
        return top2gating(self.wg(input))


def top2gating(logits: torch.Tensor) -> _Routing:
    """From logits of shape (tokens, experts): the balancing loss, the weights of the experts' outputs, and their mask.

    The last two have the shape (tokens, experts, slots). A token goes to its best expert, and to a second that is
    drawn at random, in evaluation too. An expert has twice its even share of slots, and drops what does not fit.
    """
    tokens, experts = logits.shape
    if tokens == 0 or tokens % experts:
        raise AssertionError(f"The number of tokens must be a multiple of the {experts} experts, and is {tokens}.")
    capacity = 2 * tokens // experts
    probabilities = logits.softmax(dim=1, dtype=torch.float32)
    first = probabilities.argmax(dim=1, keepdim=True)
    second = _with_gumbel_noise(logits.detach()).scatter(1, first, -math.inf).argmax(dim=1, keepdim=True)

    # All first choices queue ahead of all second ones.
    queue = torch.cat([first, second])
    is_chosen = queue == torch.arange(experts, device=logits.device)
    slots = (is_chosen.cumsum(dim=0).gather(1, queue) - 1).view(2, tokens).T
    choices = queue.view(2, tokens).T

    shares = probabilities.gather(1, choices) * (slots < capacity)
    shares = shares / shares.sum(dim=1, keepdim=True).clamp(min=torch.finfo(shares.dtype).eps)
    places = choices * capacity + slots.clamp(max=capacity - 1)  # a dropped token adds zero
    weights = shares.new_zeros(tokens, experts * capacity).scatter_add(1, places, shares).view(tokens, experts, -1)
    balancing_loss = (probabilities.mean(dim=0) * is_chosen[:tokens].float().mean(dim=0)).mean()
    return balancing_loss.to(logits.dtype), weights.to(logits.dtype), weights.bool()


def _with_gumbel_noise(logits: torch.Tensor) -> torch.Tensor:
    """The largest of the results is a draw from the softmax."""
    zero = torch.zeros((), device=logits.device)
    return logits + torch.distributions.Gumbel(zero, zero + 1, validate_args=False).sample(logits.shape)


mirror_fairscale(__name__)
