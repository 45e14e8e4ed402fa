"""The keys of a local state dict that are no unit: buffers, other names of a unit, and unwrapped parameters."""

from compat.checkpoint.combining import replicas
from compat.checkpoint.combining.fsdp_shards import Held, Placed
from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import MismatchError
from compat.checkpoint.layouts import names
from compat.checkpoint.layouts.fsdp import Layout, Member, Unit
from compat.checkpoint.options import option
from compat.checkpoint.sources.saved.shard_signs import is_known_buffer
from compat.checkpoint.sources.schemes.experts import Experts
from compat.checkpoint.sources.schemes.scheme import RankWeights
from compat.checkpoint.tensors.compare import recorded_checksum, same_value, view_of


def tie(checkpoint: Checkpoint, owner: str, alias: str) -> None:
    """Give a weight a second name, unless the checkpoint has that name already."""
    owner = checkpoint.ties.get(owner, owner)
    if owner not in checkpoint.weights:
        raise MismatchError(f"the metadata ties {alias} to {owner}, which it does not list", advice=ask_for_metadata())
    if alias not in checkpoint.weights:
        checkpoint.weights[alias], checkpoint.ties[alias] = checkpoint.weights[owner], owner


def add_other_keys(
    checkpoint: Checkpoint, saved: RankWeights, layout: Layout, placements: list[Placed], experts: Experts
) -> list[Placed]:
    """Add those keys to the checkpoint's weights. Returns a unit for each parameter that no wrapper owned."""
    shards = saved.ranks
    tensors = shards.map(lambda weights: weights.tensors)
    units, buffer_names = {placed.unit.key for placed in placements}, set(layout.buffer_names)
    buffers, unwrapped, search = [], [], _UnitSearch(tensors, placements)
    for key, tensor in tensors.first.items():
        if key in units or key in checkpoint.weights:
            continue
        is_buffer = key in buffer_names or is_known_buffer(key) or not tensor.dtype.is_floating_point
        if not is_buffer and (same := search.same_unit(key)) is not None:
            _add_alias(checkpoint, key, same, layout)
        elif names.is_flat_key(key):
            cause = f"has {key}, which the metadata does not describe"
            raise MismatchError(cause, file=shards.files[0], advice=ask_for_metadata())
        elif (
            not is_buffer
            and (parameter := _as_parameter(checkpoint, key, tensors, saved.keep_experts, experts)) is not None
        ):
            unwrapped.append(parameter)
        else:
            buffers.append(key)
    _add_buffers(checkpoint, tensors, buffers, placements, experts)
    for parameter in unwrapped:
        if tensors.first[parameter.unit.key].numel not in parameter.sizes(len(shards)):
            raise MismatchError(
                f"{parameter.unit.key} does not fit the model", file=shards.files[0], advice=ask_for_metadata()
            )
        checkpoint.weights |= parameter.unflatten([rank[parameter.unit.key] for rank in tensors.values])
    return unwrapped


def _as_parameter(
    checkpoint: Checkpoint, key: str, tensors: replicas.Copies, keep_experts: bool, experts: Experts
) -> Placed | None:
    """The unit of a floating-point tensor that no wrapper owned. None if the model has no such parameter."""
    model, tensor = checkpoint.model, tensors.first[key]
    if model is not None and key not in model.parameters:
        return None
    if model is not None and model.parameters[key].owner != key:  # tied there, and trained by itself in the saving run
        shape = model.parameters[key].shape
        return Placed(_lone_unit(key, shape), Held.COPIED if tensor.shape == shape else Held.SHARDED)
    if experts.is_numbered(key) or (keep_experts and replicas.is_unequal(tensors, key)):
        return _lone_expert(key, tensor.shape, names.parent(key), experts)
    return Placed(_lone_unit(key, tensor.shape), Held.COPIED, names.parent(key))


def _add_buffers(
    checkpoint: Checkpoint, tensors: replicas.Copies, keys: list[str], placements: list[Placed], experts: Experts
) -> None:
    paths = {placed.path for placed in placements if placed.held is Held.EXPERT}
    shared = []
    for key in keys:
        path = names.innermost(key, paths)
        if path is None and not experts.is_numbered(key):
            checkpoint.weights[key] = tensors.first[key]
            shared.append(key)
        else:
            expert = _lone_expert(key, tensors.first[key].shape, path or "", experts)
            checkpoint.weights |= expert.unflatten([rank[key] for rank in tensors.values])
            checkpoint.buffers.update(expert.names)
    checkpoint.buffers.update(shared)
    replicas.compare_buffers(tensors, shared, checkpoint.findings)


def _lone_expert(key: str, shape: tuple[int, ...], path: str, experts: Experts) -> Placed:
    return Placed.expert(_lone_unit(key, shape), path, lambda name: experts.names(name, path))


def _lone_unit(key: str, shape: tuple[int, ...]) -> Unit:
    return Unit(key, (Member(key, shape),))


class _UnitSearch:
    """Finds the unit whose shard another key repeats.

    A tie without flattening, or a wrapper under two names, has its shard under both keys.
    """

    def __init__(self, tensors: replicas.Copies, placements: list[Placed]) -> None:
        self._tensors, self._placed = tensors, placements
        self._positions: dict[tuple, dict[int | None, list[int]]] = {}  # by a shard's kind, and then by its checksum
        for position, placed in enumerate(placements):
            if placed.held is not Held.EXPERT:
                of_kind = self._positions.setdefault(self._kind(placed.unit.key), {})
                of_kind.setdefault(recorded_checksum(tensors.first[placed.unit.key]), []).append(position)

    def _kind(self, key: str) -> tuple:
        return self._tensors.first[key].dtype, self._tensors.first[key].shape, names.is_flat_key(key)

    def same_unit(self, key: str) -> Placed | None:
        first = self._tensors.first
        of_kind, checksum = self._positions.get(self._kind(key), {}), recorded_checksum(first[key])
        checksums = of_kind if checksum is None else (checksum, None)
        positions = sorted(position for possible in checksums for position in of_kind.get(possible, ()))
        similar = [self._placed[position] for position in positions]
        shared = [placed for placed in similar if view_of(first[placed.unit.key]) == view_of(first[key])]
        equal = shared or [placed for placed in similar if self._are_equal(placed.unit.key, key)]
        distinct_shapes = {tuple(member.shape for member in placed.unit.members) for placed in equal}
        return equal[0] if len(distinct_shapes) == 1 else None

    def _are_equal(self, key: str, other_key: str) -> bool:
        return all(same_value(rank[key], rank[other_key]) for rank in self._tensors.values)


def _add_alias(checkpoint: Checkpoint, key: str, same: Placed, layout: Layout) -> None:
    """Tie the names under `key` to those of the unit that it repeats."""
    if not names.is_flat_key(key):
        return tie(checkpoint, same.unit.key, key)
    path = names.parent(same.unit.key)
    aliases = [alias for wrapper in layout.wrappers if same.unit in wrapper.units for _, alias in wrapper.ties]
    for name in (*(member.name for member in same.unit.members), *aliases):
        tie(checkpoint, name, names.join(names.parent(key), name[len(path) :].lstrip(".")))


def ask_for_metadata() -> str:
    return (
        f"Pass {option('model', 'FILE.py:NAME')}, where NAME() returns the plain model, or name the files with "
        f"local_metadata_dict() too."
    )
