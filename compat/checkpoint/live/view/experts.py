"""Which of a model's experts this rank holds."""

from collections.abc import Iterator

import torch.distributed as dist
from torch import nn

from compat.checkpoint.descriptions import protocol
from compat.checkpoint.layouts.experts import ExpertLayer, in_expert_order, parse_expert, partial_layers

_GROUP_ATTRIBUTES = ("all2all_group", "group")  # of fairseq's MOELayer, and of fairscale's own


class LiveExperts:
    """The layers of a running model that have only some of their experts, and this rank's place in each."""

    def __init__(self, modules: dict[str, nn.Module], shapes: dict[str, tuple[int, ...]]) -> None:
        self.layers = partial_layers(shapes)
        ranks = {path: _rank_in(modules[path], layer) for path, layer in self.layers.items()}
        self.ranks = {path: rank for path, rank in ranks.items() if rank is not None}  # where the place is known

    def layer_of(self, name: str) -> str | None:
        """The path of the layer, if this is the name of an expert's tensor in one."""
        expert = parse_expert(name) if self.layers else None
        return expert.layer if expert is not None and expert.layer in self.layers else None

    def whole_name(self, name: str) -> str:
        """The name that the model on one GPU has for what this rank holds under `name`."""
        expert = parse_expert(name) if self.ranks else None
        if expert is None or expert.layer not in self.ranks:
            return name
        return self.layers[expert.layer].name_on(self.ranks[expert.layer], expert)

    def names_on_all_ranks(self, name: str) -> Iterator[str]:
        """The whole model's names for what each rank holds under `name`."""
        expert = parse_expert(name) if self.ranks else None
        if expert is None or expert.layer not in self.ranks:
            yield name
        else:
            layer = self.layers[expert.layer]
            yield from (layer.name_on(rank, expert) for rank in range(layer.holders))

    def on_one_gpu(self, names: list[str]) -> list[str]:
        """A list of this rank's names as the model on one GPU would have it."""
        whole_names: list[str] = []
        for name in names:
            whole_names += self.names_on_all_ranks(name)
        return in_expert_order(whole_names, self.ranks)


def _rank_in(module: nn.Module, layer: ExpertLayer) -> int | None:
    """This rank's place among those that hold the layer's experts. None where the module does not show it."""
    if not dist.is_initialized():
        return None
    groups = [protocol.expert_group_of(module), *(vars(module).get(name) for name in _GROUP_ATTRIBUTES)]
    group = next((candidate for candidate in groups if isinstance(candidate, dist.ProcessGroup)), dist.group.WORLD)
    return dist.get_rank(group) if dist.get_world_size(group) == layer.holders else None
