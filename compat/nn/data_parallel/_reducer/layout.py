"""Which gradients travel together. Every rank reaches the same answer without communicating."""

import itertools

import torch

_REPLICATED_BUCKET_BYTES = 25 << 20  # DistributedDataParallel's default

Owner = int | None  # the rank that keeps a gradient, or None for all ranks


def bucket_members(owners: dict[torch.Tensor, Owner], most_elements: int) -> list[tuple[Owner, list[torch.Tensor]]]:
    """The buckets, in the order in which they fill up if the gradients come in the order of the keys."""
    lanes: dict[tuple[Owner, torch.dtype, torch.device], list[torch.Tensor]] = {}
    for parameter, owner in owners.items():
        lanes.setdefault((owner, parameter.dtype, parameter.device), []).append(parameter)
    buckets = []
    for (owner, dtype, _), lane in lanes.items():
        if owner is None:
            groups = _consecutive(lane, _REPLICATED_BUCKET_BYTES // dtype.itemsize)
        else:
            groups = _smallest_together(lane, most_elements)
        buckets += [(owner, members) for members in groups if members]
    places = {id(parameter): place for place, parameter in enumerate(owners)}
    return sorted(buckets, key=lambda bucket: places[id(bucket[1][-1])])


def _smallest_together(parameters: list[torch.Tensor], most_elements: int) -> list[list[torch.Tensor]]:
    """One bucket with the smallest parameters that fit, as in fairscale. Each other one is alone, and is not copied."""
    by_size = sorted(parameters, key=torch.numel)
    totals = itertools.accumulate(map(torch.numel, by_size))
    small = {id(parameter) for parameter, total in zip(by_size, totals, strict=True) if total <= most_elements}
    together = [parameter for parameter in parameters if id(parameter) in small]
    alone = [[parameter] for parameter in parameters if id(parameter) not in small]
    return [together, *alone]


def _consecutive(parameters: list[torch.Tensor], enough: int) -> list[list[torch.Tensor]]:
    """Buckets that are closed once they have `enough` elements. A parameter that has enough by itself is alone."""
    full: list[list[torch.Tensor]] = []
    filling, size = [], 0
    for parameter in parameters:
        if parameter.numel() >= enough:
            full.append([parameter])
            continue
        filling.append(parameter)
        size += parameter.numel()
        if size >= enough:
            full.append(filling)
            filling, size = [], 0
    return [*full, filling]
