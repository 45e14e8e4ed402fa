"""Put joined weights back into the plain model's order, which flattening loses."""

from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.joining import Placed
from compat.checkpoint.layouts import names
from compat.checkpoint.sources.saved.envelope import Weights
from compat.checkpoint.sources.saved.shard_signs import module_order


def restore_order(checkpoint: Checkpoint, shard: Weights, placed: list[Placed]) -> bool:
    """Put the weights in the plain model's order. False if the files do not give it."""
    modules = module_order(shard)
    in_units = [name for p in placed for name in (member.name for member in p.unit.members)]
    flat = sum(names.is_flat_key(p.unit.key) for p in placed)
    is_known = modules is not None or not flat or len(placed) == 1
    if modules is None:
        modules = list(dict.fromkeys(map(names.parent, [*(in_units if flat else shard.tensors), *checkpoint.weights])))
    position = {module: index for index, module in enumerate(modules)}

    def place(name: str) -> tuple[int, bool, bool]:
        module = names.parent(name)
        while module and module not in position:  # an expert's name has a component of its own
            module = names.parent(module)
        return position.get(module, -1), module != names.parent(name), name in checkpoint.buffers

    within = {name: index for index, name in enumerate(in_units if flat else shard.tensors)}
    ordered = sorted(checkpoint.weights, key=lambda name: (*place(name), within.get(name, len(within))))
    checkpoint.weights = {name: checkpoint.weights[name] for name in ordered}
    # A script that merges two state dicts has the first one's `_metadata`.
    return is_known and (len(placed) == 1 or all(names.parent(name) in position for name in in_units))
