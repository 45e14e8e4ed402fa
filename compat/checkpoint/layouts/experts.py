"""How fairscale's and fairseq's MOELayer number their experts.

A layer has `gate.wg`, with a row for each expert of the model, and `experts`, a list of one rank's own. With L in that
list, expert J of rank R is expert R * L + J of the model.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from compat.checkpoint.layouts.names import join

_GATE = "gate.wg.weight"
_EXPERT = re.compile(r"(?:(?P<layer>.*?)\.)??experts\.(?P<index>[0-9]{1,9})\.(?P<rest>.+)", re.DOTALL)
_ANY_GATE = (
    *(_GATE, "gate.weight", "router.weight"),  # fairscale; transformers; Megatron
    *("router.gate.weight", "router.classifier.weight", "router.layer.weight"),  # torchtitan; NLLB; MegaBlocks
)
_ANY_EXPERT = re.compile(r"(?:(?P<layer>.*?)\.)??experts\.(?:(?:expert_)?(?P<index>[0-9]{1,9})\.)?.+", re.DOTALL)
_KEPT_BY_RANK = re.compile(r"(^|\.)rank_[0-9]+\.")


class ExpertName(NamedTuple):
    """The name of an expert's tensor, cut as `{layer}.experts.{number}.{rest}`."""

    layer: str
    number: int
    rest: str

    def __str__(self) -> str:
        return join(self.layer, f"experts.{self.number}", self.rest)


class ExpertLayer(NamedTuple):
    """A layer of which a state dict holds `local` of `total` experts."""

    local: int
    total: int

    @property
    def holders(self) -> int:
        """The number of ranks that have all experts between them."""
        return self.total // self.local

    def name_on(self, rank: int, name: ExpertName) -> str:
        """The name in the whole model of what a rank holds under `name`."""
        return str(name._replace(number=rank * self.local + name.number))


def parse_expert(name: str) -> ExpertName | None:
    match = _EXPERT.fullmatch(name)
    return None if match is None else ExpertName(match["layer"] or "", int(match["index"]), match["rest"])


def gate_rows(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """The number of experts that each layer's gate chooses from."""
    gates = {name: shape for name, shape in shapes.items() if f".{name}".endswith(f".{_GATE}") and len(shape) == 2}
    return {name.removesuffix(_GATE).removesuffix("."): shape[0] for name, shape in gates.items()}


def partial_layers(shapes: Mapping[str, tuple[int, ...]], count: int | None = None) -> dict[str, ExpertLayer]:
    """The layers that lack experts which other ranks have. `count` stands in for gates that are not there."""
    totals = gate_rows(shapes)
    held: dict[str, set[int]] = {}
    for expert in filter(None, map(parse_expert, shapes)) if totals or count else ():
        held.setdefault(expert.layer, set()).add(-1 if _KEPT_BY_RANK.search(expert.rest) else expert.number)
    layers = {}
    for path, numbers in held.items():
        local, total = len(numbers), totals.get(path, count or 0)
        if numbers == set(range(local)) and local < total and total % local == 0:
            layers[path] = ExpertLayer(local, total)
    return layers


def lacks_experts(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, ExpertLayer]:
    """The layers of any kind of model that have some experts, and fewer than their gate has rows.

    Experts are numbered modules, or stacked on the first dim of each tensor. Those that were kept by rank all count.
    """
    numbered, stacked, ranks = defaultdict(set), defaultdict(set), defaultdict(set)
    widths: dict[str, set[int]] = defaultdict(set)
    for name, shape in shapes.items():
        if match := _ANY_EXPERT.fullmatch(_KEPT_BY_RANK.sub(r"\1", name)):
            layer, kept = match["layer"] or "", _KEPT_BY_RANK.search(name)
            ranks[layer].add(kept and kept[0])
            widths[layer].update(shape[-2:] if len(shape) == 3 or match["index"] else ())
            if match["index"] is not None:
                numbered[layer].add(int(match["index"]))
            elif len(shape) == 3:
                stacked[layer].add(shape[0])
    held = {layer: len(numbers) for layer, numbers in numbered.items()}
    held |= {layer: max(sizes) for layer, sizes in stacked.items()}
    layers = {}
    for layer, count in held.items():
        gates = (shapes.get(join(layer, gate), ()) for gate in _ANY_GATE)
        rows, columns = next((shape for shape in gates if len(shape) == 2), (0, 0))
        is_transposed = columns == count and columns not in widths[layer]
        if count * len(ranks[layer]) < rows and not is_transposed:
            layers[layer] = ExpertLayer(count * len(ranks[layer]), rows)
    return layers


def in_expert_order(names: Iterable[str], layers: Iterable[str], behind_gates: bool = False) -> list[str]:
    """The names with each layer's experts together and by number: where its first one is, or else behind its gate."""
    names = list(names)
    members: dict[str, list[ExpertName]] = {layer: [] for layer in layers}
    anchors = {join(layer, _GATE): layer for layer in members} if behind_gates else {}
    ordered: list[str | list[ExpertName]] = []
    placed: set[str] = set()
    for name in names:
        expert = parse_expert(name) if members else None
        if expert is not None and expert.layer in members:
            members[expert.layer].append(expert)
            layer: str | None = expert.layer
        else:
            ordered.append(name)
            layer = anchors.get(name)
        if layer is not None and layer not in placed:
            placed.add(layer)
            ordered.append(members[layer])
    flat: list[str] = []
    for item in ordered:
        if isinstance(item, list):
            flat += map(str, sorted(item, key=lambda expert: expert.number))
        else:
            flat.append(item)
    return flat
