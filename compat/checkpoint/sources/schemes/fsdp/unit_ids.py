"""Which unit each id of an FSDP rank's optimizer stands for. No file records how a script grouped or filtered them."""

import itertools
import math
from collections.abc import Iterator, Sequence

from compat.checkpoint.combining.fsdp_shards import Held, Placed
from compat.checkpoint.combining.ranked import Ranked
from compat.checkpoint.contents.advice import ask_for_model
from compat.checkpoint.contents.checkpoint import Checkpoint, OptimizerState
from compat.checkpoint.descriptions.plain_model import PlainModel
from compat.checkpoint.errors import AmbiguousError, MismatchError
from compat.checkpoint.layouts import names
from compat.checkpoint.layouts.fsdp import Member, Unit, shard_size
from compat.checkpoint.layouts.optimizer import state_shape
from compat.checkpoint.sources.saved.saved_optimizer import SavedOptimizer, groups_of
from compat.checkpoint.sources.schemes import parameters
from compat.checkpoint.sources.schemes.fsdp import wrapping
from compat.checkpoint.sources.schemes.matching import Undecided, only_pairing

_MOST_WRAPPERS_TRIED_SINGLY = 6


def state_sizes(saved: SavedOptimizer) -> list[int | None]:
    """The length of each id's elementwise state, where it has any."""
    return [math.prod(shape) if shape else None for shape in map(state_shape, saved.entries)]


def units_by_id(checkpoint: Checkpoint, saved: Ranked[SavedOptimizer], units: list[Placed]) -> list[Placed]:
    """The unit of each id. `units` are in the order of the wrapped model's `parameters()`."""
    try:
        paired = _inner_wrappers(saved, units) or _paired(checkpoint, saved, units)
    except Undecided:
        cause = "the optimizer's ids fit the parameters in more than one way: its groups or its filter are not recorded"
        raise AmbiguousError(cause, file=saved.files[0], advice=ask_for_model(checkpoint)) from None
    if paired is None:
        cause = "the sizes of the optimizer state do not fit the shards of the weights"
        advice = f"Check that it is this model's. {ask_for_model(checkpoint)}"
        raise MismatchError(cause, file=saved.files[0], advice=advice)
    return paired


def _paired(checkpoint: Checkpoint, saved: Ranked[SavedOptimizer], units: list[Placed]) -> list[Placed] | None:
    """Pair the ids with units: in an order that is stated, or else in the only way that the sizes allow."""
    sizes = state_sizes(saved.first)
    slots = OptimizerState(groups_of(saved.first.plain), []).by_group(sizes)

    def fits(size: int | None, placed: Placed) -> bool:
        if placed.held is Held.COPIED and not names.is_flat_key(placed.unit.key) and len(sizes) < len(units):
            return size in (None, placed.unit.numel)  # a shard of this length may be that of a whole wrapper
        return size is None or size in placed.sizes(len(saved))

    for listed in _stated_orders(checkpoint.model, saved.first, units):
        if len(listed) == len(sizes) and all(map(fits, sizes, listed)):
            return listed
    try:
        return only_pairing(slots, units, fits)
    except Undecided:
        trained = _trained(checkpoint, units)
        if len(trained) != len(sizes) or (paired := only_pairing(slots, trained, fits)) is None:
            raise
        return paired


def _stated_orders(model: PlainModel | None, saved: SavedOptimizer, units: list[Placed]) -> Iterator[list[Placed]]:
    """The units as the saved groups name them, and then as the model's optimizer lists them."""
    by_key = {placed.unit.key: placed for placed in units}
    yield [by_key[key] for key in map(names.unwrapped, saved.listed_names or ()) if key in by_key]
    if model is not None and model.groups is not None:
        groups = [_units_of_group(group, units, model.order) for group in model.groups]
        listed = [placed for group in groups for placed in group]
        has_saved_sizes = list(map(len, groups)) == [group.size for group in groups_of(saved.plain)]
        if has_saved_sizes and len(set(map(id, listed))) == len(listed):
            yield listed


def _trained(checkpoint: Checkpoint, units: list[Placed]) -> list[Placed]:
    """The units that were not frozen. Without the model, only a unit that stayed gathered shows that it was."""
    if checkpoint.model is None:
        has_shards = any(placed.held is Held.SHARDED for placed in units)
        return [placed for placed in units if placed.held is not Held.COPIED or not has_shards]
    frozen = {name for name, parameter in checkpoint.model.parameters.items() if not parameter.trainable}
    return [placed for placed in units if not all(member.name in frozen for member in placed.unit.members)]


def _units_of_group(group: list[str], units: list[Placed], order: list[str]) -> list[Placed]:
    """The units that hold the parameters of one group of the plain optimizer."""
    position = {name: index for index, name in enumerate(group)}
    in_group = [placed for placed in units if any(member.name in position for member in placed.unit.members)]
    if group == [name for name in order if name in position]:
        return in_group
    return sorted(
        in_group, key=lambda placed: min(position.get(member.name, len(group)) for member in placed.unit.members)
    )


def _inner_wrappers(saved: Ranked[SavedOptimizer], units: list[Placed]) -> list[Placed] | None:
    """fairscale 0.3.0 saves the inner wrappers' weights whole, and leaves no trace of those wrappers."""
    sizes, (root, *inner) = state_sizes(saved.first), units
    if root.unit.key != "flat_param" or not inner or not 1 < len(sizes) < len(units) or len(saved) == 1:
        return None
    if any(placed.held is not Held.COPIED or names.is_flat_key(placed.unit.key) for placed in inner):
        return None
    members = [placed.unit.members[0] for placed in inner]
    inner_units = wrapping.only(_flat_wrappings(members, sizes[1:], len(saved), root=False))
    return [root, *inner_units] if inner_units and sizes[0] in root.sizes(len(saved)) else None


def _flat_wrappings(members: list[Member], sizes: list[int | None], ranks: int, root: bool) -> Iterator[list[Placed]]:
    """Every way to wrap and flatten the members that gives shards of these sizes."""

    def fits(size: int | None, share: list[Member]) -> bool:
        return size in (None, shard_size(sum(member.numel for member in share), ranks))

    for shares in wrapping.possible_wrappings(members, sizes, fits, root):
        yield list(map(_flat_unit, shares))


def _flat_unit(share: Sequence[Member], path: str = "") -> Placed:
    return Placed(Unit(f"the flat parameter with {share[0].name}", tuple(share)), Held.SHARDED, path)


def in_parameters_order(checkpoint: Checkpoint, units: list[Placed]) -> list[Placed]:
    """A flat parameter comes before all that is inside its wrapper, and any other stays where the model has it."""
    first: dict[str, int] = {}
    for position, name in enumerate(checkpoint.weights):
        parts = name.split(".")
        for depth in range(len(parts) + 1):
            first.setdefault(".".join(parts[:depth]), position)
    places = [placed.unit.key if placed.unit.key in checkpoint.weights else placed.path for placed in units]
    return [
        units[index]
        for index in sorted(range(len(units)), key=lambda index: (first.get(places[index], 0), len(places[index])))
    ]


def units_of_whole_weights(
    checkpoint: Checkpoint, saved: Ranked[SavedOptimizer], wrappers: list[str]
) -> list[Placed] | None:
    """The units of optimizer shards beside whole weights, without metadata. Raises `Undecided` if several fit."""
    sizes = state_sizes(saved.first)

    readings = list(parameters.readings(parameters.candidates(checkpoint)))
    if checkpoint.model is not None and not wrappers:  # fairseq's --fp16 flattens the trainable parameters itself
        readings.append(parameters.not_frozen(readings[0], checkpoint.model))

    def possibilities() -> Iterator[list[Placed]]:
        for reading in readings:
            for units in _unit_lists(reading, wrappers or [""]):
                if len(units) != len(sizes) and checkpoint.model is not None:
                    units = _trained(checkpoint, units)
                if len(units) != len(sizes):
                    continue
                if paired := _paired(checkpoint, saved, in_parameters_order(checkpoint, units)):
                    yield paired
            if not wrappers and len(saved) > 1:
                members = [candidate.member for candidate in parameters.once_each(reading)]
                yield from _flat_wrappings(members, sizes, len(saved), root=True)

    return wrapping.only(possibilities(), lambda units: [placed.unit.members for placed in units])


def _unit_lists(candidates: list[parameters.Candidate], wrappers: list[str]) -> Iterator[list[Placed]]:
    """The units for each choice of flattened wrappers. Among very many, all but the first are taken to be alike."""
    by_wrapper = wrapping.by_wrapper(candidates, wrappers)
    owned = {}
    for path, of_wrapper in by_wrapper.items():
        if of_wrapper:
            owned[path] = [candidate.member for candidate in parameters.once_each(of_wrapper)]
    wrapped = {candidate.member.name for of_wrapper in by_wrapper.values() for candidate in of_wrapper}
    outside = parameters.once_each([candidate for candidate in candidates if candidate.member.name not in wrapped])
    loose = [Placed(Unit(candidate.member.name, (candidate.member,)), Held.COPIED) for candidate in outside]
    free = len(owned) if len(owned) <= _MOST_WRAPPERS_TRIED_SINGLY else 2
    for choice in itertools.product((True, False), repeat=free):
        units = list(loose)
        for position, (path, share) in enumerate(owned.items()):
            if choice[min(position, free - 1)]:
                units.append(_flat_unit(share, path))
            else:
                units += [Placed(Unit(member.name, (member,)), Held.SHARDED, path) for member in share]
        yield units
