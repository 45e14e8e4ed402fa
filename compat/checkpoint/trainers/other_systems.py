"""Shards of systems other than fairscale. They look alike, and reading them as fairscale's would give wrong tensors."""

from typing import Any, NamedTuple

from compat.checkpoint.containers.objects import Foreign
from compat.checkpoint.errors import UnsupportedError
from compat.checkpoint.layouts.names import EXTRA_STATE, leaf
from compat.checkpoint.tensors.lazy import LazyTensor
from compat.checkpoint.tensors.pieces import Piece


class OtherSystemError(UnsupportedError):
    """A shard that fairscale did not write."""


class _System(NamedTuple):
    """Another system, with the keys and the classes by which its files are known."""

    name: str
    keys: tuple[str, ...]
    classes: tuple[str, ...]
    advice: str


_SYSTEMS = (
    _System(
        "DeepSpeed",
        ("ds_version", "zero_stage", "single_partition_of_fp32_groups", "fp32_flat_groups"),
        ("deepspeed.runtime.zero", "deepspeed.runtime.fp16"),
        "Use the zero_to_fp32.py that DeepSpeed saves beside its checkpoints.",
    ),
    _System(
        "torch_xla's FSDP",
        ("shard_info", "_fsdp_shard_flat_param_0"),
        (),
        "Use python -m torch_xla.distributed.fsdp.consolidate_sharded_ckpts.",
    ),
    _System(
        "torch's own FSDP that does not say where its values belong",
        ("_flat_param",),
        ("torch.distributed._shard", "torch.distributed.tensor.DTensor", "torch.distributed._tensor"),
        "Load it into the same model on the same number of ranks, and save it with torch.distributed.checkpoint.",
    ),
    _System(
        "fairscale's SSD offload, with paths in place of values",
        (),
        ("fairscale.experimental.nn.ssd_offload",),
        "Load it with the fairscale release that wrote it, and save state_dict() or local_state_dict().",
    ),
)
_DEPTH = 3  # deeper down, a configuration may mention another system without being its file


def _is_a_modules_own(key: object) -> bool:
    return isinstance(key, str) and leaf(key) == EXTRA_STATE


def refuse_other_systems(tree: Any) -> None:
    """Refuse a file whose first levels have the keys or the classes of another system's shards."""
    keys, classes, level = set(), set(), [tree]
    for depth in range(_DEPTH + 1):
        classes |= {value.kind for value in level if isinstance(value, Foreign)}
        dicts = {id(value): value for value in level if isinstance(value, dict)}
        level = []
        for items in dicts.values():
            for key, value in items.items():
                is_structure = depth == 0 or isinstance(value, dict | list | Foreign | LazyTensor)
                if isinstance(key, str) and is_structure and not isinstance(value, Piece):
                    keys.add(leaf(key))
                if not _is_a_modules_own(key):
                    level.append(value)
    for system in _SYSTEMS:
        if keys & set(system.keys) or any(kind.startswith(system.classes) for kind in classes):
            raise OtherSystemError(f"is a shard of {system.name}, not a fairscale checkpoint", advice=system.advice)
