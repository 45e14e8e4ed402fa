"""Linear layers and embeddings whose weight is divided among the ranks. Each rank holds a plain tensor."""

from collections.abc import Callable
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import nn

from compat._imports import mirror_fairscale
from compat.checkpoint.descriptions.protocol import LiveSplit
from compat.checkpoint.layouts.splits import Split
from compat.nn.model_parallel.initialize import (
    get_model_parallel_group,
    get_model_parallel_rank,
    get_model_parallel_world_size,
)
from compat.nn.model_parallel.mappings import (
    copy_to_model_parallel_region,
    gather_from_model_parallel_region,
    reduce_from_model_parallel_region,
    scatter_to_model_parallel_region,
)
from compat.nn.model_parallel.utils import VocabUtility, divide_and_check_no_remainder, ensure_divisibility

_InitMethod = Callable[[torch.Tensor], object]


def _current_split(dim: int, stride: int) -> LiveSplit:
    """This rank's place in a split over today's model parallel group."""
    place = get_model_parallel_group(), get_model_parallel_rank(), get_model_parallel_world_size()
    return LiveSplit(Split(dim, stride), *place)


# Subclasses in other projects import this function, so its name and signature are fairscale's.
def _initialize_affine_weight(
    weight: torch.Tensor,
    out_features: int,
    in_features: int,
    per_partition_size: int,
    partition_dim: int,
    init_method: _InitMethod,
    stride: int = 1,
    return_master_weight: bool = False,
) -> torch.Tensor | None:
    """Draw the whole weight and keep this rank's part, so that a seed gives one model at every size."""
    split = _current_split(partition_dim, stride)
    whole = weight
    if split.size == 1:
        init_method(weight)
    else:
        ensure_divisibility(per_partition_size, stride)
        whole = torch.empty(out_features, in_features, dtype=weight.dtype)
        init_method(whole)
        ranges = split.ranges(whole.size(partition_dim))
        pieces = [whole.narrow(partition_dim, held.start, len(held)) for held in ranges]
        for destination, piece in zip(weight.detach().chunk(stride, partition_dim), pieces, strict=True):
            destination.copy_(piece.detach())
    return whole.detach() if return_master_weight else None


class _ParallelLayer(nn.Module):
    """A `SplitLayer` of the checkpoint code. Class-level defaults serve subclasses that skip the constructor."""

    _split_dims: ClassVar[dict[str, int]]
    _stride = 1
    _built_as: tuple[int, int] | None = None
    weight: nn.Parameter

    def _parameter_splits(self) -> dict[str, LiveSplit]:
        self._check_group()
        return {
            name: _current_split(dim, self._stride)
            for name, dim in self._split_dims.items()
            if getattr(self, name, None) is not None
        }

    def _create_weight(
        self, rows: int, columns: int, init_method: _InitMethod, stride: int = 1, keep_whole: bool = False
    ) -> torch.Tensor | None:
        """Give the layer its part of a whole weight of this shape. With `keep_whole`, return the whole."""
        if stride < 1:
            raise ValueError(f"stride must be positive, not {stride}")
        dim = self._split_dims["weight"]
        split = _current_split(dim, stride)
        self._stride, self._built_as = stride, (split.rank, split.size)
        shape = [rows, columns]
        shape[dim] = share = divide_and_check_no_remainder(shape[dim], split.size)
        self.weight = nn.Parameter(torch.empty(shape))
        return _initialize_affine_weight(self.weight, rows, columns, share, dim, init_method, stride, keep_whole)

    def _check_group(self) -> None:
        """Raise if the groups have changed since the layer was built, so that it holds the wrong part."""
        now = get_model_parallel_rank(), get_model_parallel_world_size()
        if self._built_as is not None and self._built_as != now:
            raise RuntimeError(
                f"This {type(self).__name__} holds part {self._built_as[0]} of {self._built_as[1]}, but now runs as "
                f"model parallel rank {now[0]} of {now[1]}. Build it again and fill it with compat.checkpoint.load."
            )


class _Linear(_ParallelLayer):
    """What the two linear layers share."""

    in_features: int
    out_features: int
    bias: nn.Parameter | None

    def get_master_weight(self) -> torch.Tensor:
        """The whole weight. Every rank of the model parallel group must make this call."""
        dim = self._split_dims["weight"]
        blocks = self.weight.detach().movedim(dim, -1).unflatten(-1, (self._stride, -1))
        return gather_from_model_parallel_region(blocks).flatten(-2).movedim(-1, dim)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class ColumnParallelLinear(_Linear):
    """A linear layer of which each rank computes some of the outputs."""

    _split_dims: ClassVar[dict[str, int]] = {"weight": 0, "bias": 0}

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        gather_output: bool = True,
        init_method: _InitMethod = nn.init.xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.gather_output = in_features, out_features, gather_output
        self.master_weight = self._create_weight(
            out_features, in_features, init_method, stride, keep_master_weight_for_test
        )
        self.output_size_per_partition = self.weight.size(0)
        self.register_parameter("bias", nn.Parameter(torch.zeros(self.output_size_per_partition)) if bias else None)

    def forward(self, input_: torch.Tensor) -> torch.Tensor:
        self._check_group()
        own_outputs = F.linear(copy_to_model_parallel_region(input_), self.weight, self.bias)
        return gather_from_model_parallel_region(own_outputs) if self.gather_output else own_outputs


class RowParallelLinear(_Linear):
    """A linear layer of which each rank takes some of the inputs. The bias is whole on every rank."""

    _split_dims: ClassVar[dict[str, int]] = {"weight": 1}

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        input_is_parallel: bool = False,
        init_method: _InitMethod = nn.init.xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.input_is_parallel = in_features, out_features, input_is_parallel
        self.master_weight = self._create_weight(
            out_features, in_features, init_method, stride, keep_master_weight_for_test
        )
        self.input_size_per_partition = self.weight.size(1)
        self.register_parameter("bias", nn.Parameter(torch.zeros(out_features)) if bias else None)

    def forward(self, input_: torch.Tensor) -> torch.Tensor:
        self._check_group()
        own_inputs = input_ if self.input_is_parallel else scatter_to_model_parallel_region(input_)
        total = reduce_from_model_parallel_region(F.linear(own_inputs, self.weight))
        return total if self.bias is None else total + self.bias


class _Embedding(_ParallelLayer):
    """What the two embeddings share."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None,
        max_norm: float | None,
        norm_type: float,
        scale_grad_by_freq: bool,
        sparse: bool,
        init_method: _InitMethod,
    ) -> None:
        super().__init__()
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx={padding_idx} is outside the vocabulary of {num_embeddings} tokens")
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self._create_weight(num_embeddings, embedding_dim, init_method)

    def _look_up(self, rows: torch.Tensor, padding_row: int | None, max_norm: float | None) -> torch.Tensor:
        return F.embedding(
            rows, self.weight, padding_row, max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        )

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


class VocabParallelEmbedding(_Embedding):
    """An embedding of which each rank holds some of the tokens. A token outside the vocabulary gives zeros."""

    _split_dims: ClassVar[dict[str, int]] = {"weight": 0}

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        init_method: _InitMethod = nn.init.xavier_normal_,
    ) -> None:
        super().__init__(
            num_embeddings, embedding_dim, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, init_method
        )
        self.vocab_start_index, self.vocab_end_index = VocabUtility.vocab_range_from_global_vocab_size(
            num_embeddings, get_model_parallel_rank(), get_model_parallel_world_size()
        )
        self.num_embeddings_per_partition = self.weight.size(0)

    def forward(self, input_: torch.Tensor) -> torch.Tensor:
        self._check_group()
        rows = input_ - self.vocab_start_index
        is_held = (rows >= 0) & (input_ < self.vocab_end_index)
        if self.max_norm is not None or self.scale_grad_by_freq or self.sparse:
            # These act on every row that is looked up, so no row may stand in for another rank's token.
            held_vectors = self._look_up(rows[is_held], self._padding_row(), self.max_norm)
            vectors = held_vectors.new_zeros(*rows.shape, held_vectors.size(-1))
            vectors[is_held] = held_vectors
        else:  # shapes do not depend on the tokens, so the host need not wait for the device
            held_vectors = self._look_up(rows * is_held, self._padding_row(), None)
            vectors = held_vectors.masked_fill_(~is_held.unsqueeze(-1), 0)
        return reduce_from_model_parallel_region(vectors)

    def _padding_row(self) -> int | None:
        if self.padding_idx is None:
            return None
        token = self.padding_idx % self.num_embeddings
        return token - self.vocab_start_index if self.vocab_start_index <= token < self.vocab_end_index else None


class ParallelEmbedding(_Embedding):
    """An embedding of which each rank holds a piece of every token's vector."""

    _split_dims: ClassVar[dict[str, int]] = {"weight": 1}

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        init_method: _InitMethod = nn.init.xavier_normal_,
        keep_master_weight_for_test: bool = False,
    ) -> None:
        super().__init__(
            num_embeddings, embedding_dim, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, init_method
        )
        self.embedding_dim_per_partition = self.weight.size(1)

    def forward(self, input_: torch.Tensor) -> torch.Tensor:
        self._check_group()
        if self.max_norm is not None:
            self._limit_norms(input_.unique(), self.max_norm)
        return gather_from_model_parallel_region(self._look_up(input_, self.padding_idx, None))

    @torch.no_grad()
    def _limit_norms(self, tokens: torch.Tensor, max_norm: float) -> None:
        """Limit the norms of these tokens' whole vectors, of which a rank has only a piece."""
        vectors = gather_from_model_parallel_region(self.weight[tokens])
        self.weight[tokens] = scatter_to_model_parallel_region(vectors.renorm(self.norm_type, 0, max_norm))


mirror_fairscale(__name__)
