"""Arithmetic for dividing a dimension among ranks."""

import torch

from compat._imports import mirror_fairscale


def ensure_divisibility(numerator: int, denominator: int) -> None:
    """Raise an AssertionError if the division leaves a remainder."""
    if numerator % denominator:
        raise AssertionError(f"{numerator} is not divisible by {denominator}")  # the type that callers catch


def divide_and_check_no_remainder(numerator: int, denominator: int) -> int:
    """The quotient, or an AssertionError if it is not whole."""
    ensure_divisibility(numerator, denominator)
    return numerator // denominator


def split_tensor_along_last_dim(
    tensor: torch.Tensor, num_partitions: int, contiguous_split_chunks: bool = False
) -> tuple[torch.Tensor, ...]:
    """Equal pieces, which are views unless `contiguous_split_chunks` is set."""
    ensure_divisibility(tensor.size(-1), num_partitions)
    pieces = tensor.chunk(num_partitions, dim=-1)
    return tuple(piece.contiguous() for piece in pieces) if contiguous_split_chunks else pieces


class VocabUtility:
    """The first token of a rank's share of the vocabulary, and the one after its last."""

    @staticmethod
    def vocab_range_from_per_partition_vocab_size(
        per_partition_vocab_size: int, rank: int, world_size: int
    ) -> tuple[int, int]:
        return rank * per_partition_vocab_size, (rank + 1) * per_partition_vocab_size

    @staticmethod
    def vocab_range_from_global_vocab_size(global_vocab_size: int, rank: int, world_size: int) -> tuple[int, int]:
        share = divide_and_check_no_remainder(global_vocab_size, world_size)
        return rank * share, (rank + 1) * share


mirror_fairscale(__name__)
