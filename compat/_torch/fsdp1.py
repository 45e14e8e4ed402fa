"""torch's first FSDP, whose flat parameters have no public description."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch


def is_fsdp1(module: torch.nn.Module) -> bool:
    wrapper = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None)
    return wrapper is not None and isinstance(module, wrapper)


class Fsdp1Member(NamedTuple):
    """A parameter in one of FSDP1's flat ones. This rank has its elements from `start` to `stop`."""

    holder: torch.Tensor  # what the optimizer sees: the flat parameter or, with `use_orig_params`, this rank's part
    is_flattened: bool
    places: list[tuple[torch.nn.Module, str]]
    shape: tuple[int, ...]
    start: int
    stop: int
    local_start: int
    layout: Any  # as from `dtensor_layout`, if it was a DTensor


def fsdp1_members(module: Any) -> Iterator[Fsdp1Member]:
    """The parameters in one wrapper's flat parameter. Any other module has none."""
    if not is_fsdp1(module) or module._handle is None:
        return
    flat = module._handle.flat_param
    aliases: dict[tuple[Any, str], list[tuple[Any, str]]] = {}
    for shared in flat._shared_param_infos:
        aliases.setdefault((shared.prim_module, shared.prim_param_name), []).append((shared.module, shared.param_name))
    for index, (info, local) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
        place, is_flattened = (info.module, info.param_name), flat._params is None
        start = local.intra_param_start_idx if local.in_shard else 0
        yield Fsdp1Member(
            flat if is_flattened else flat._params[index],
            is_flattened,
            [place, *aliases.get(place, ())],
            tuple(flat._shapes[index]),
            start,
            start + (local.numel_in_shard if local.in_shard else 0),
            local.offset_in_shard if local.in_shard and is_flattened else 0,
            flat._param_extensions[index],
        )


def reshard_fsdp1(module: Any) -> None:
    """Free the whole parameters that one wrapper keeps after a forward pass, and would use again in the next."""
    if module.training_state.name == "SUMMON_FULL_PARAMS":
        raise RuntimeError("this cannot be done inside summon_full_params")
    handle = module._handle
    if handle is not None and hasattr(handle.flat_param, "_local_shard"):  # set before the first forward pass
        handle.reshard(handle.uses_sharded_strategy)
        handle.post_reshard()
        handle._prefetched = False
