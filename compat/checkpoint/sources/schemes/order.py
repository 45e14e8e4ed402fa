"""Put joined weights back into the plain model's order, which flattening loses."""

from collections.abc import Mapping

from compat.checkpoint.combining.fsdp_shards import Placed
from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.layouts import names
from compat.checkpoint.sources.saved.envelope import Weights
from compat.checkpoint.sources.saved.shard_signs import module_order


def restore_order(
    checkpoint: Checkpoint, shard: Weights, placements: list[Placed], experts: Mapping[str, tuple[str, ...]]
) -> bool:
    """Put the weights in the plain model's order. False if the files do not give it."""
    # A numbered expert goes where its module is in the files. A name by rank goes behind the module that it extends.
    local: dict[str, str] = {}
    for name, by_rank in experts.items():
        if by_rank[0] == name:
            local |= dict.fromkeys(by_rank, name)
    in_units = [member.name for placed in placements for member in placed.unit.members]
    is_flat = any(names.is_flat_key(placed.unit.key) for placed in placements)
    saved_order = in_units if is_flat else list(shard.tensors)
    recorded = module_order(shard)
    modules = recorded or dict.fromkeys(map(names.parent, [*saved_order, *checkpoint.weights]))
    position = {module: index for index, module in enumerate(modules)}
    within = {name: index for index, name in enumerate(saved_order)}

    def place(output_name: str) -> tuple[int, bool, bool, int]:
        name = local.get(output_name, output_name)
        module = names.parent(name)
        while module and module not in position:
            module = names.parent(module)
        return (
            position.get(module, -1),
            module != names.parent(name),
            output_name in checkpoint.buffers,
            within.get(name, len(within)),
        )

    checkpoint.weights = {name: checkpoint.weights[name] for name in sorted(checkpoint.weights, key=place)}
    if len(placements) == 1 or (recorded is None and not is_flat):
        return True
    # A script that merges two state dicts has the first one's `_metadata`.
    return recorded is not None and all(names.parent(name) in position for name in in_units)
