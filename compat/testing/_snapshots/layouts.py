"""How the ranks of a run on fairscale or the shims cut its tensors."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypedDict

import torch.distributed as dist
from torch import nn

from compat.checkpoint.layouts.names import FSDP_CHILD, is_flat_key, join, unwrapped
from compat.testing._snapshots.kinds import is_a, is_fsdp

_SPLIT_DIMS = {
    "ColumnParallelLinear": {"weight": 0, "bias": 0},
    "RowParallelLinear": {"weight": 1},
    "VocabParallelEmbedding": {"weight": 0},
    "ParallelEmbedding": {"weight": 1},
}


class RecordedSharding(TypedDict):
    """FSDP flattens a tensor of this shape, and these ranks hold its pieces in order."""

    shape: list[int]
    ranks: list[int]


class RecordedSplit(TypedDict):
    """A model-parallel tensor has `blocks` blocks along `dim`, and these ranks hold a part of each in order."""

    dim: int
    blocks: int
    ranks: list[int]


class RecordedLayout(TypedDict):
    """One model as one rank sees it, by the names of its parameters. A split tensor's part may be sharded too."""

    sharded: dict[str, RecordedSharding]
    split: dict[str, RecordedSplit]


class FlatUnit(NamedTuple):
    """A flat parameter, and the parameters that lie end to end in it."""

    key: str
    shapes: dict[str, list[int]]  # by the parameters' names in the model
    fsdp: Any  # the wrapper that shards it, or None for a FlattenParamsWrapper on its own

    def pieces(self) -> dict[str, slice]:
        """The slice of this rank's shard that each parameter takes up. It is empty for one that lies elsewhere."""
        rank, world_size = (0, 1) if self.fsdp is None else (self.fsdp.rank, self.fsdp.world_size)
        length = math.ceil(sum(map(math.prod, self.shapes.values())) / world_size)
        start, pieces = -rank * length, {}
        for name, shape in self.shapes.items():
            stop = start + math.prod(shape)
            pieces[name] = slice(min(max(start, 0), length), min(max(stop, 0), length))
            start = stop
        return pieces


def flat_units(model: nn.Module) -> Iterator[FlatUnit]:
    """The flat parameters of a model. One whose wrapper has two names comes twice."""
    module: Any
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = unwrapped(path)
        if is_fsdp(module):
            for key, unit in module.local_metadata_dict()["param_metadata"][0]["params"].items():
                if is_flat_key(key):
                    yield FlatUnit(join(prefix, key), _shapes(prefix, unit["names"], unit["shapes"]), module)
        elif is_a(module, "FlattenParamsWrapper") and not path.endswith(FSDP_CHILD):
            for index, key in enumerate(module.flat_param_names):
                names, shapes, _ = module.metadata(index)
                yield FlatUnit(join(prefix, key), _shapes(prefix, names, shapes), None)


def _shapes(prefix: str, names: list[str], shapes: list[Any]) -> dict[str, list[int]]:
    return {join(prefix, unwrapped(name)): list(shape) for name, shape in zip(names, shapes, strict=True)}


def notes_on_fairscale(models: dict[str, nn.Module]) -> dict[str, Any]:
    """The keys that only a snapshot of the real fairscale has, for joining its pieces and for advice."""
    return {
        "layouts": {name: _layout_of(model) for name, model in models.items()},
        "mixed_precision": any(map(_has_mixed_precision, models.values())),
    }


def _has_mixed_precision(model: nn.Module) -> bool:
    return any(is_fsdp(module) and module.mixed_precision for module in model.modules())


def _layout_of(model: nn.Module) -> RecordedLayout:
    layout = RecordedLayout(sharded={}, split={})
    for unit in flat_units(model):
        for name, shape in unit.shapes.items():
            layout["sharded"][name] = RecordedSharding(shape=shape, ranks=_sharding_ranks(unit.fsdp))
    for path, module in model.named_modules(remove_duplicate=False):
        for name, sharding in _unflattened_shardings(module):
            layout["sharded"][join(unwrapped(path), name)] = sharding
        for name, split in _splits(module):
            layout["split"][join(unwrapped(path), name)] = split
    return layout


def _sharding_ranks(fsdp: Any) -> list[int]:
    if fsdp is None or fsdp.world_size == 1:  # fairseq gives a wrapper on one rank a stand-in for a group
        return [dist.get_rank() if dist.is_initialized() else 0]
    return dist.get_process_group_ranks(fsdp.process_group)


def _unflattened_shardings(module: Any) -> Iterator[tuple[str, RecordedSharding]]:
    """The shardings of an unflattened FSDP wrapper. Its metadata lacks the second name of a tie, so it is not used."""
    if not is_fsdp(module):
        return
    shards = set(module.params)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if parameter in shards and not is_flat_key(name):
            yield unwrapped(name), RecordedSharding(shape=list(parameter._orig_size), ranks=_sharding_ranks(module))


def _splits(module: nn.Module) -> Iterator[tuple[str, RecordedSplit]]:
    """The splits of one of fairscale's model-parallel layers, by parameter. Any other module has none."""
    for base in type(module).__mro__:
        if base.__module__.startswith("fairscale.") and base.__name__ in _SPLIT_DIMS:
            from fairscale.nn.model_parallel import get_model_parallel_group

            ranks = dist.get_process_group_ranks(get_model_parallel_group())
            for name, dim in _SPLIT_DIMS[base.__name__].items():
                yield name, RecordedSplit(dim=dim, blocks=getattr(module, "_noted_stride", 1), ranks=ranks)
