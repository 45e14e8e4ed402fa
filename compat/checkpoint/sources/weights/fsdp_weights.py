"""Join local state dicts into whole weights."""

import enum
import re
from dataclasses import dataclass, replace

from compat.checkpoint import copies
from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.errors import MismatchError, MissingError, blaming, listing
from compat.checkpoint.layouts import names
from compat.checkpoint.layouts.fsdp import Layout, Member, Unit, shard_size
from compat.checkpoint.ranked import Ranked, require_distinct
from compat.checkpoint.sources.saved.envelope import Weights
from compat.checkpoint.sources.saved.shard_signs import is_known_buffer, key_of_unit, module_order
from compat.checkpoint.sources.weights import world_size
from compat.checkpoint.sources.weights.wrapping import layout_from_model
from compat.checkpoint.tensors.compare import alike, same_value, sample, view_of
from compat.checkpoint.tensors.lazy import Chain, LazyTensor, Span

_OFTEN_SHARED = re.compile(r"(^|\.)(embed_tokens|(word_|tok_|token_)?embed(dings?)?|wte|lm_head)$")
_NO_METADATA = (
    "Pass --model FILE.py:NAME, where NAME() returns the plain model, or name the files with local_metadata_dict() too."
)


class Held(enum.Enum):
    SHARDED = enum.auto()
    COPIED = enum.auto()  # whole on every rank: frozen and left gathered, unwrapped, or on a group of one rank
    EXPERT = enum.auto()  # whole on every rank, different on each, and kept so


@dataclass(frozen=True)
class Placed:
    """A unit, and how the ranks hold it."""

    unit: Unit
    held: Held
    path: str = ""  # of its wrapper

    def sizes(self, ranks: int) -> tuple[int, ...]:
        """The lengths that its optimizer state can have. Copied weights can still have sharded state."""
        sharded = shard_size(self.unit.numel, ranks)
        return (sharded,) if self.held is Held.SHARDED else (sharded, self.unit.numel)

    def names(self, numbers: list[int]) -> list[str]:
        own = [member.name for member in self.unit.members]
        if self.held is Held.EXPERT:
            return [copies.expert_name(name, self.path, number) for number in numbers for name in own]
        return own

    def unflatten(self, tensors: list[LazyTensor], numbers: list[int]) -> dict[str, LazyTensor]:
        """The members' values, from one tensor per rank: weights or elementwise optimizer state."""
        if self.held is Held.EXPERT:
            wholes = tensors
        elif self.held is Held.COPIED and tensors[0].numel == self.unit.numel:
            wholes = tensors[:1]
        else:
            wholes = [Chain(tensors)]
        spans = [Span(whole, member.shape, start) for whole in wholes for member, start, _ in self.unit.spans()]
        return dict(zip(self.names(numbers), spans, strict=True))


def join_shards(
    checkpoint: Checkpoint, shards: Ranked[Weights], layouts: Ranked[Layout] | None, keep_experts: bool
) -> list[Placed]:
    """Fill in the checkpoint's weights. Returns the units in the order of the wrapped model's `parameters()`."""
    tensors = shards.map(lambda weights: weights.tensors)
    with blaming(shards.files[0]):
        layout = _layout(checkpoint, shards, layouts)
    placed = _place(layout, shards, layouts, keep_experts)
    sharded = [p.unit for p in placed if p.held is Held.SHARDED]
    _require_ranks_in_order(checkpoint, tensors, layouts, sharded)

    for p in placed:
        checkpoint.weights |= p.unflatten([rank[p.unit.key] for rank in tensors.values], shards.numbers)
    for wrapper in layout.wrappers:
        is_expert = any(p.held is Held.EXPERT and p.unit in wrapper.units for p in placed) if wrapper.ties else False
        for owner, alias in wrapper.ties:
            for number in shards.numbers if is_expert else [None]:
                pair = [n if number is None else copies.expert_name(n, wrapper.path, number) for n in (owner, alias)]
                _tie(checkpoint, *pair)
    placed += _add_other_keys(checkpoint, shards, layout, placed, keep_experts)
    copied = [p.unit.key for p in placed if p.held is Held.COPIED]
    copies.compare_weights(tensors, copied, checkpoint.findings, 0, copies.expert_refusal)
    if not layout.records_ties and checkpoint.model is None and any(names.is_flat_key(u.key) for u in layout.units):
        checkpoint.findings.notice(
            "Metadata of fairscale 0.3.7 and 0.3.8 does not record tied weights. If the model has any, pass --model to "
            "get their other names."
        )
    elif checkpoint.model is None and (empty := _empty_embeddings(checkpoint, shards.first)):
        checkpoint.findings.notice(
            f"The files have no weights under {listing(empty)}. Shard metadata omits the second name of a module that "
            "the model holds twice: if this is one, pass --model to get it."
        )
    if layouts is not None and all(names.is_flat_key(p.unit.key) for p in placed):
        return placed
    position = {key: index for index, key in enumerate(tensors.first)}
    return sorted(placed, key=lambda p: position[p.unit.key])


def _empty_embeddings(checkpoint: Checkpoint, shard: Weights) -> list[str]:
    modules = module_order(shard) or []
    holders = {names.parent(name) for name in (*checkpoint.weights, *modules)}
    return [module for module in modules if _OFTEN_SHARED.search(module) and module not in holders]


def _layout(checkpoint: Checkpoint, shards: Ranked[Weights], layouts: Ranked[Layout] | None) -> Layout:
    if layouts is None:
        if checkpoint.model is None:
            cause = "holds flat parameters or shards, and no metadata with their names and shapes"
            raise MissingError(cause, advice=_NO_METADATA)
        return layout_from_model(shards.first, checkpoint.model, len(shards))
    wrappers = [
        replace(wrapper, units=tuple(replace(u, key=key_of_unit(u.key, shards.first)) for u in wrapper.units))
        for wrapper in layouts.first.wrappers
    ]
    layout = replace(layouts.first, wrappers=tuple(wrappers))
    if missing := [unit.key for unit in layout.units if unit.key not in shards.first.tensors]:
        advice = "Use the metadata of the same model, and name all files of the save."
        raise MismatchError(f"lacks {missing[0]}, which the metadata in {layouts.files[0]} lists", advice=advice)
    members = [member.name for unit in layout.units for member in unit.members]
    if len(set(members)) < len(members):
        raise MismatchError("has metadata that lists a parameter twice", advice="Use the metadata of the same model.")
    return layout


def _place(layout: Layout, shards: Ranked[Weights], layouts: Ranked[Layout] | None, keep_experts: bool) -> list[Placed]:
    tensors = shards.map(lambda weights: weights.tensors)
    placed = []
    for wrapper in layout.wrappers:
        held = {}
        for unit in wrapper.units:
            is_whole = tensors.first[unit.key].numel == unit.numel
            if is_whole and unit.numel <= 1 < len(shards):  # a shard and a copy have the same length
                is_whole = (
                    wrapper.expert or unit.key in shards.first.per_rank or _is_unpadded(unit, layout, layouts, tensors)
                )
            held[unit] = Held.COPIED if is_whole else Held.SHARDED
        whole = [unit.key for unit, how in held.items() if how is Held.COPIED]
        is_expert = keep_experts and any(copies.is_unequal(tensors, key) for key in whole)
        for unit, how in held.items():
            path = wrapper.path or names.parent(unit.key)
            placed.append(Placed(unit, Held.EXPERT if is_expert and how is Held.COPIED else how, path))
    return placed


def _is_unpadded(unit: Unit, layout: Layout, layouts: Ranked[Layout] | None, tensors: copies.Copies) -> bool:
    if layouts is None or layouts.values[-1] == layouts.first:
        return any(sample(tensors.first[unit.key])) and not copies.is_unequal(tensors, unit.key)
    return layouts.values[-1].units[layout.units.index(unit)].padding == 0


def _require_ranks_in_order(
    checkpoint: Checkpoint, tensors: copies.Copies, layouts: Ranked[Layout] | None, sharded: list[Unit]
) -> None:
    findings = checkpoint.findings
    hint = " If the files are right, then --model is not the saving run's model." if layouts is None else ""
    world_size.require_all_ranks(tensors, [(unit, tensors.first[unit.key].numel) for unit in sharded], findings, hint)
    if len(tensors) == 1 or not sharded:
        return
    require_distinct(tensors.map(lambda rank: [rank[unit.key] for unit in sharded]), findings)
    is_confirmed = False
    if layouts is not None and len(layouts) == len(tensors):
        first = Weights(tensors.first)
        recorded = layouts.map(lambda layout: {key_of_unit(unit.key, first): unit for unit in layout.units})
        is_confirmed = world_size.require_recorded_padding(recorded, sharded) and layouts.files == tensors.files
    if not is_confirmed:
        findings.check(lambda: world_size.require_zero_padding(tensors, sharded, hint))


def _tie(checkpoint: Checkpoint, owner: str, alias: str) -> None:
    owner = checkpoint.ties.get(owner, owner)
    if owner not in checkpoint.weights:
        raise MismatchError(f"the metadata ties {alias} to {owner}, which it does not list", advice=_NO_METADATA)
    if alias not in checkpoint.weights:
        checkpoint.weights[alias], checkpoint.ties[alias] = checkpoint.weights[owner], owner


def _add_other_keys(
    checkpoint: Checkpoint, shards: Ranked[Weights], layout: Layout, placed: list[Placed], keep_experts: bool
) -> list[Placed]:
    """Keys that are no unit: buffers, other names of a unit, and parameters that no wrapper owned."""
    tensors = shards.map(lambda weights: weights.tensors)
    units, buffer_names, model = {p.unit.key for p in placed}, set(layout.buffer_names), checkpoint.model
    experts = sorted({p.path for p in placed if p.held is Held.EXPERT}, key=len, reverse=True)
    buffers, unwrapped = [], []
    for key, tensor in tensors.first.items():
        if key in units or key in checkpoint.weights:
            continue
        is_buffer = key in buffer_names or is_known_buffer(key) or not tensor.dtype.is_floating_point
        if not is_buffer and (same := _same_unit(key, tensors, placed)) is not None:
            _add_alias(checkpoint, key, same, layout)
        elif names.is_flat_key(key):
            cause = f"has {key}, which the metadata does not describe"
            raise MismatchError(cause, file=shards.files[0], advice=_NO_METADATA)
        elif not is_buffer and model is not None and key in model.parameters and model.parameters[key].owner != key:
            unwrapped.append(_untied(key, tensor, model.parameters[key].shape))
        elif not is_buffer and (model is None or key in model.parameters):
            is_expert = keep_experts and copies.is_unequal(tensors, key)
            held = Held.EXPERT if is_expert else Held.COPIED
            unwrapped.append(Placed(Unit(key, (Member(key, tensor.shape),)), held, names.parent(key)))
        elif (path := next((path for path in experts if names.is_within(key, path)), None)) is not None:
            own = Placed(Unit(key, (Member(key, tensor.shape),)), Held.EXPERT, path)
            checkpoint.weights |= own.unflatten([rank[key] for rank in tensors.values], shards.numbers)
            checkpoint.buffers.update(own.names(shards.numbers))
        else:
            checkpoint.weights[key] = tensor
            buffers.append(key)
    for p in unwrapped:
        if tensors.first[p.unit.key].numel not in p.sizes(len(shards)):
            raise MismatchError(f"{p.unit.key} does not fit the model", file=shards.files[0], advice=_NO_METADATA)
        checkpoint.weights |= p.unflatten([rank[p.unit.key] for rank in tensors.values], shards.numbers)
    checkpoint.buffers.update(buffers)
    copies.compare_buffers(tensors, buffers, checkpoint.findings)
    return unwrapped


def _untied(key: str, tensor: LazyTensor, shape: tuple[int, ...]) -> Placed:
    """The model ties it, and the saving run trained it by itself."""
    return Placed(Unit(key, (Member(key, shape),)), Held.COPIED if tensor.shape == shape else Held.SHARDED)


def _same_unit(key: str, tensors: copies.Copies, placed: list[Placed]) -> Placed | None:
    """A tie without flattening, or a wrapper under two names, has its shard under both keys."""
    first = tensors.first
    similar = [p for p in placed if p.held is not Held.EXPERT and alike(first[p.unit.key], first[key])]
    similar = [p for p in similar if names.is_flat_key(p.unit.key) == names.is_flat_key(key)]
    shared = [p for p in similar if view_of(first[p.unit.key]) == view_of(first[key])]
    equal = shared or [p for p in similar if all(same_value(rank[p.unit.key], rank[key]) for rank in tensors.values)]
    return equal[0] if len({tuple(m.shape for m in p.unit.members) for p in equal}) == 1 else None


def _add_alias(checkpoint: Checkpoint, key: str, same: Placed, layout: Layout) -> None:
    if not names.is_flat_key(key):
        return _tie(checkpoint, same.unit.key, key)
    path = names.parent(same.unit.key)
    aliases = [alias for wrapper in layout.wrappers if same.unit in wrapper.units for _, alias in wrapper.ties]
    for name in (*(member.name for member in same.unit.members), *aliases):
        _tie(checkpoint, name, names.join(names.parent(key), name[len(path) :].lstrip(".")))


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
