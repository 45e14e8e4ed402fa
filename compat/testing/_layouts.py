"""How the ranks of fairscale's run cut its tensors, noted as plain data so that a recording can hold it."""

from collections.abc import Iterator
from typing import Any, TypedDict

import torch.distributed as dist
from torch import nn

from compat.checkpoint.layouts.names import is_flat_key, join, unwrapped
from compat.testing._parts import is_fsdp

_SPLIT_DIMS = {
    "ColumnParallelLinear": {"weight": 0, "bias": 0},
    "RowParallelLinear": {"weight": 1},
    "VocabParallelEmbedding": {"weight": 0},
    "ParallelEmbedding": {"weight": 1},
}


class Sharding(TypedDict):
    """FSDP flattens a tensor of this shape, and these ranks hold its pieces in order."""

    shape: list[int]
    ranks: list[int]


class Split(TypedDict):
    """A model-parallel tensor has `blocks` blocks along `dim`, and these ranks hold a part of each in order."""

    dim: int
    blocks: int
    ranks: list[int]


class Layout(TypedDict):
    """One model as one rank sees it, by the names of its parameters. A split tensor's part may be sharded too."""

    sharded: dict[str, Sharding]
    split: dict[str, Split]


def layout_of(model: nn.Module) -> Layout:
    """The layout of a model that is built from real fairscale's classes."""
    layout = Layout(sharded={}, split={})
    for path, module in model.named_modules(remove_duplicate=False):
        if is_fsdp(module):
            layout["sharded"].update((join(unwrapped(path), name), own) for name, own in _shardings(module))
        layout["split"].update((join(unwrapped(path), name), own) for name, own in _splits(module))
    return layout


def has_mixed_precision(model: nn.Module) -> bool:
    return any(is_fsdp(module) and module.mixed_precision for module in model.modules())


def _shardings(wrapper: Any) -> Iterator[tuple[str, Sharding]]:
    # fairseq gives a wrapper on one rank a stand-in for a group.
    ranks = [dist.get_rank()] if wrapper.world_size == 1 else dist.get_process_group_ranks(wrapper.process_group)
    for key, unit in wrapper.local_metadata_dict()["param_metadata"][0]["params"].items():
        if is_flat_key(key):
            for name, shape in zip(unit["names"], unit["shapes"], strict=True):
                yield unwrapped(name), Sharding(shape=list(shape), ranks=ranks)
    # The metadata lacks the second name of a tie that is not flattened.
    own = set(wrapper.params)
    for name, parameter in wrapper.named_parameters(remove_duplicate=False):
        if parameter in own and not is_flat_key(name):
            yield unwrapped(name), Sharding(shape=list(parameter._orig_size), ranks=ranks)


def _splits(module: nn.Module) -> Iterator[tuple[str, Split]]:
    from fairscale.nn import model_parallel

    for kind, dims in _SPLIT_DIMS.items():
        if isinstance(module, getattr(model_parallel.layers, kind)):
            ranks = dist.get_process_group_ranks(model_parallel.get_model_parallel_group())
            for name, dim in dims.items():
                yield name, Split(dim=dim, blocks=getattr(module, "_noted_stride", 1), ranks=ranks)
