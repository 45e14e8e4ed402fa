"""Tensor-parallel layers of the user's own. Megatron's marks say how a parameter is split, and not over which ranks."""

from collections.abc import Iterator

import torch.distributed as dist
from torch import nn

from compat._torch.modules import own_parameters
from compat.checkpoint.descriptions import protocol
from compat.checkpoint.descriptions.protocol import LiveSplit
from compat.checkpoint.errors import UnsupportedError
from compat.checkpoint.layouts.names import join
from compat.checkpoint.layouts.splits import Split

ADVICE = (
    "Pass tensor_parallel_group= with the group across which those parameters are split. If they are whole, that is a "
    "group of this rank alone."
)


def _marks_of(module: nn.Module) -> dict[str, Split]:
    marks = {name: protocol.marked_split(parameter) for name, parameter in own_parameters(module).items()}
    return protocol.kept_marks(module) | {name: split for name, split in marks.items() if split is not None}


def splits_of(module: nn.Module, group: dist.ProcessGroup | None) -> dict[str, LiveSplit]:
    """The module's split parameters: those that a shim describes, and with a group those that are marked."""
    if group is None:
        return protocol.splits_of(module)
    place = (group, dist.get_rank(group), dist.get_world_size(group))
    return {name: LiveSplit(split, *place) for name, split in _marks_of(module).items()} | protocol.splits_of(module)


def require_other_ranks(name: str, split: LiveSplit, data_parallel_groups: list[dist.ProcessGroup]) -> None:
    """Refuse a split across ranks that hold copies or shards of one part. Its sizes may fit, and its values do not."""
    other_parts = set(dist.get_process_group_ranks(split.group)) - {dist.get_rank()}
    for group in data_parallel_groups:
        if shared := other_parts.intersection(dist.get_process_group_ranks(group)):
            raise UnsupportedError(
                f"ranks {dist.get_rank()} and {min(shared)} are both in tensor_parallel_group, and the model's "
                f"wrapping gives them copies or shards of the same {name}",
                advice=ADVICE,
            )


def marked_names(model: nn.Module) -> Iterator[str]:
    """The names of the parameters that have marks, and that no shim describes."""
    for path, module in model.named_modules():
        for name in _marks_of(module):
            if name not in protocol.splits_of(module):
                yield join(path, name)


def require_whole(model: nn.Module, has_all_ranks: bool) -> None:
    """Refuse to save marked parameters without their group, if they may be slices.

    `has_all_ranks` says that the model's own groups reach every rank of the job.
    """
    name = next(marked_names(model), None)
    if name is None:
        return
    if any(map(_has_parts, model.modules())) or not has_all_ranks:
        cause = f"{name} is marked for tensor parallelism, so this rank may hold only a slice of it"
        raise UnsupportedError(cause, advice=f"Nothing was saved. {ADVICE}")


def _has_parts(module: nn.Module) -> bool:
    """Whether a module is a model-parallel shim on several ranks."""
    return any(split.size > 1 for split in protocol.splits_of(module).values())
