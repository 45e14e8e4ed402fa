"""The gradients of sparse embeddings. Their size is not known in advance, so they have no place in a bucket."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from compat import _collectives
from compat.nn.data_parallel._reducer.layout import Owner


def sparse_weight_ids(model: nn.Module) -> set[int]:
    """The weights of `nn.Embedding(sparse=True)`, and of other layers that follow its convention."""
    layers = (layer for layer in model.modules() if vars(layer).get("sparse") is True)
    return {id(getattr(layer, "weight", None)) for layer in layers}


@torch.no_grad()
def average(weights: list[tuple[torch.Tensor, Owner]], group: Any) -> None:
    """Average the gradients. One is dense if any rank's is, as for an embedding that is tied to a linear layer."""
    kinds = []  # for each weight, whether this rank has a gradient, and whether that is dense
    for weight, _ in weights:
        kinds.append([weight.grad is not None, weight.grad is not None and not weight.grad.is_sparse])
    counts = _collectives.combined(torch.tensor(kinds, dtype=torch.int32, device=weights[0][0].device), group)
    for (weight, owner), (ranks_with_any, ranks_with_dense) in zip(weights, counts.tolist(), strict=True):
        if not ranks_with_any:
            continue
        # Out of place: the values of a sparse gradient can be the very memory of another layer's gradient.
        share = _own_gradient(weight, as_dense=bool(ranks_with_dense)) / dist.get_world_size(group)
        total = _collectives.combined(share, group)
        weight.grad = total if owner in (None, dist.get_rank(group)) else None


def _own_gradient(weight: torch.Tensor, *, as_dense: bool) -> torch.Tensor:
    if weight.grad is not None:
        return weight.grad.to_dense().contiguous() if as_dense else weight.grad
    if as_dense:
        return weight.new_zeros(weight.shape)
    no_rows = torch.empty(1, 0, dtype=torch.int64, device=weight.device)
    return torch.sparse_coo_tensor(no_rows, weight.new_empty(0, *weight.shape[1:]), weight.shape, check_invariants=True)
