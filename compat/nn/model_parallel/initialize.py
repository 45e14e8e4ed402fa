"""The process groups: one for each dimension of a (data, pipeline, model) grid of the ranks.

Calls in the wrong order raise AssertionError, which is what callers of fairscale catch.
"""

import torch
import torch.distributed as dist

from compat._imports import mirror_fairscale

# Separate variables under these names, because LLaMA2-Accessory and others assign groups of their own to them.
_MODEL_PARALLEL_GROUP: dist.ProcessGroup | None = None
_DATA_PARALLEL_GROUP: dist.ProcessGroup | None = None
_PIPELINE_PARALLEL_GROUP: dist.ProcessGroup | None = None


def initialize_model_parallel(
    model_parallel_size_: int,
    pipeline_length: int = 1,
    *,
    model_parallel_backend: str | None = None,
    pipeline_backend: str | None = None,
    ddp_backend: str | None = None,
) -> None:
    """Divide the world into groups. Neighbouring ranks share a model. Every rank must make this call."""
    global _MODEL_PARALLEL_GROUP, _DATA_PARALLEL_GROUP, _PIPELINE_PARALLEL_GROUP
    if not dist.is_initialized():
        raise AssertionError("Call torch.distributed.init_process_group() before initialize_model_parallel().")
    if any(group is not None for group in _groups()):
        raise AssertionError("model parallel is already initialized. Call destroy_model_parallel() first.")
    shape = _grid_shape(int(model_parallel_size_), int(pipeline_length))
    grid = torch.arange(dist.get_world_size(), device="cpu").view(shape)
    _DATA_PARALLEL_GROUP = _group_along(grid, 0, ddp_backend)
    _PIPELINE_PARALLEL_GROUP = _group_along(grid, 1, pipeline_backend)
    _MODEL_PARALLEL_GROUP = _group_along(grid, 2, model_parallel_backend)


def _group_along(grid: torch.Tensor, dim: int, backend: str | None) -> dist.ProcessGroup:
    """This rank's group among those that run along a dimension. Without a backend, it has that of the default group.

    A DeviceMesh would not keep that: on a machine with a GPU, torch 2.10 turns gloo into NCCL.
    """
    members = grid.movedim(dim, -1).reshape(-1, grid.size(dim)).tolist()
    return dist.new_subgroups_by_enumeration(members, backend=backend)[0]


def _grid_shape(model_size: int, pipeline_length: int) -> tuple[int, int, int]:
    """The sizes of the data, pipeline and model dimensions."""
    world_size = dist.get_world_size()
    if model_size < 1 or pipeline_length < 1:
        raise ValueError(f"Sizes must be positive: model parallel size {model_size}, pipeline length {pipeline_length}")
    model_size = min(model_size, world_size)
    data_size, remainder = divmod(world_size, model_size * pipeline_length)
    if remainder:
        raise AssertionError(
            f"The world size {world_size} is not divisible by {model_size * pipeline_length} "
            f"(model parallel size {model_size} x pipeline length {pipeline_length})."
        )
    return data_size, pipeline_length, model_size


def destroy_model_parallel() -> None:
    """Forget the groups. They stay usable for whoever still holds one."""
    global _MODEL_PARALLEL_GROUP, _DATA_PARALLEL_GROUP, _PIPELINE_PARALLEL_GROUP
    _MODEL_PARALLEL_GROUP = _DATA_PARALLEL_GROUP = _PIPELINE_PARALLEL_GROUP = None


def model_parallel_is_initialized() -> bool:
    """Whether all three groups exist."""
    return all(group is not None for group in _groups())


def _groups() -> tuple[dist.ProcessGroup | None, ...]:
    return _MODEL_PARALLEL_GROUP, _DATA_PARALLEL_GROUP, _PIPELINE_PARALLEL_GROUP


def _required(group: dist.ProcessGroup | None, kind: str) -> dist.ProcessGroup:
    if group is None:
        raise AssertionError(f"{kind} parallel group is not initialized. Call initialize_model_parallel() first.")
    return group


def get_model_parallel_group() -> dist.ProcessGroup:
    """The ranks that hold the parts of this rank's model."""
    return _required(_MODEL_PARALLEL_GROUP, "model")


def get_model_parallel_world_size() -> int:
    """The number of parts of a model."""
    return dist.get_world_size(get_model_parallel_group())


def get_model_parallel_rank() -> int:
    """The index of this rank's part."""
    return dist.get_rank(get_model_parallel_group())


def get_model_parallel_src_rank() -> int:
    """The global rank of the first member of this rank's model parallel group."""
    return dist.get_global_rank(get_model_parallel_group(), 0)


def get_data_parallel_group() -> dist.ProcessGroup:
    """The ranks that hold the same part as this one, and train it on other batches."""
    return _required(_DATA_PARALLEL_GROUP, "data")


def get_data_parallel_world_size() -> int:
    """The number of copies of the model."""
    return dist.get_world_size(get_data_parallel_group())


def get_data_parallel_rank() -> int:
    """The index of this rank's copy."""
    return dist.get_rank(get_data_parallel_group())


def get_pipeline_parallel_group() -> dist.ProcessGroup:
    """The ranks that hold this rank's part of each pipeline stage."""
    return _required(_PIPELINE_PARALLEL_GROUP, "pipeline")


def get_pipeline_parallel_ranks() -> list[int]:
    """The global ranks of this rank's pipeline, in order."""
    return dist.get_process_group_ranks(get_pipeline_parallel_group())


mirror_fairscale(__name__)
