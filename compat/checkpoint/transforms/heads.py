"""Rearrange the rows of attention's projections, head by head."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.tensors.compare import same_bits
from compat.checkpoint.tensors.lazy import Gathered, LazyTensor, narrow
from compat.checkpoint.transforms.carry import Change, carried

Applies = Callable[[str], object]  # whether a transform is for the tensor of this name


def pairs_to_halves(checkpoint: Checkpoint, applies: Applies, head_rows: int) -> Checkpoint:
    """From Meta's rotary order to transformers': in a head of h rows, rows 2i and 2i+1 become i and h/2+i."""
    return _with_rows(checkpoint, applies, lambda rows: rows.reshape(-1, head_rows // 2, 2).swapaxes(1, 2))


def halves_to_pairs(checkpoint: Checkpoint, applies: Applies, head_rows: int) -> Checkpoint:
    """The inverse of `pairs_to_halves`."""
    return _with_rows(checkpoint, applies, lambda rows: rows.reshape(-1, 2, head_rows // 2).swapaxes(1, 2))


def repeat_heads(checkpoint: Checkpoint, applies: Applies, head_rows: int, times: int) -> Checkpoint:
    """Repeat each head in its place, as in 0, 0, 1, 1."""
    return _with_rows(checkpoint, applies, lambda rows: rows.reshape(-1, head_rows).repeat(times, axis=0))


def drop_repeated_heads(checkpoint: Checkpoint, applies: Applies, head_rows: int, times: int) -> Checkpoint:
    """The inverse of `repeat_heads`."""
    return _with_rows(checkpoint, applies, lambda rows: rows.reshape(-1, head_rows)[::times])


def are_heads_repeated(checkpoint: Checkpoint, applies: Applies, head_rows: int, times: int) -> bool:
    """Whether `drop_repeated_heads` would lose nothing. This reads values, up to the first that differs."""
    for tensor in (tensor for name, tensor in checkpoint.weights.items() if applies(name)):
        heads = [narrow(tensor, 0, range(at, at + head_rows)) for at in range(0, tensor.shape[0], head_rows)]
        if not all(same_bits(head, heads[n - n % times]) for n, head in enumerate(heads) if n % times):
            return False
    return True


def _with_rows(checkpoint: Checkpoint, applies: Applies, order: Callable[[np.ndarray], np.ndarray]) -> Checkpoint:
    def values(name: str, tensor: LazyTensor) -> list[LazyTensor]:
        return [Gathered(tensor, order(np.arange(tensor.shape[0])).reshape(-1)) if applies(name) else tensor]

    # A tie between a tensor that is rearranged and one that is not cannot last.
    ties = {alias: owner for alias, owner in checkpoint.ties.items() if bool(applies(alias)) == bool(applies(owner))}
    return carried(replace(checkpoint, ties=ties), Change(values=values))
