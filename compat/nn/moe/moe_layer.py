"""A layer whose experts live on different ranks, on torch's all-to-all."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from compat._imports import mirror_fairscale


class MOELayer(nn.Module):
    """Sends each token to the experts that `gate` chooses, and adds up their weighted outputs.

    `experts` is this rank's expert, or a ModuleList of them. Their parameters are marked with `expert = True`. After a
    forward pass, `l_aux` is the gate's balancing loss. Every rank of `group` must run each pass, with as many tokens.
    """

    def __init__(self, gate: nn.Module, experts: nn.Module, group: Any = None) -> None:
        super().__init__()
        self.gate = gate
        # A subclass of ModuleList with a forward pass is one expert.
        self.experts = experts if type(experts) is nn.ModuleList else nn.ModuleList([experts])
        self.group = dist.group.WORLD if group is None else group
        self.world_size = dist.get_world_size(self.group)
        self.num_local_experts = len(self.experts)
        for parameter in self.experts.parameters():
            vars(parameter)["expert"] = True

    def forward(self, *input: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        """Takes and returns one tensor of shape (sequences, tokens, features). As in fairscale, keywords are unused."""
        self._check_input(input)
        tokens = input[0].flatten(0, 1)
        self.l_aux, weights, is_sent = self.gate(tokens)
        experts, slots = weights.shape[1:]
        if experts != self.world_size * self.num_local_experts:
            raise RuntimeError(
                f"The gate routes to {experts} experts, and the group has {self.num_local_experts} on each of "
                f"{self.world_size} ranks. Build the gate for the experts of all ranks."
            )
        sent = torch.einsum("tes,tf->esf", is_sent.to(tokens.dtype), tokens)
        received = self._exchange(sent).reshape(self.world_size, self.num_local_experts, slots, -1)
        answers = [expert(work) for expert, work in zip(self.experts, received.split(1, dim=1), strict=True)]
        returned = self._exchange(torch.cat(answers, dim=1)).reshape(sent.shape)
        return torch.einsum("tes,esf->tf", weights, returned).reshape(input[0].shape)

    def _expert_group(self) -> Any:
        """The ranks among which `compat.checkpoint` numbers the experts."""
        return self.group

    def _check_input(self, given: tuple[torch.Tensor, ...]) -> None:
        if len(given) != 1 or given[0].dim() != 3:
            raise AssertionError("MOELayer takes one tensor, of shape (sequences, tokens, features).")
        if len(given[0]) % self.num_local_experts:
            raise AssertionError(
                f"The number of sequences must be a multiple of this rank's {self.num_local_experts} experts, "
                f"and is {len(given[0])}."
            )

    def _exchange(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self.world_size == 1 else _AllToAll.apply(tensor, self.group)


class _AllToAll(torch.autograd.Function):
    """Rank r gets the r-th part of every rank's tensor. Doing it again undoes it, so it is its own gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        ctx.group = group
        received = tensor.new_empty(tensor.shape)
        dist.all_to_all_single(received, tensor.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None


mirror_fairscale(__name__)
