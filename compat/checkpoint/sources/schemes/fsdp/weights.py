"""The scheme of fairscale's FSDP and FlattenParamsWrapper: join local state dicts into whole weights."""

import functools
from dataclasses import replace

from compat.checkpoint.combining import replicas
from compat.checkpoint.combining.fsdp_shards import Held, Placed
from compat.checkpoint.combining.ranked import Ranked, require_distinct
from compat.checkpoint.contents.checkpoint import Checkpoint, Findings, WeightsForm
from compat.checkpoint.errors import MismatchError, MissingError, blaming, listing
from compat.checkpoint.layouts import names
from compat.checkpoint.layouts.fsdp import Layout, Unit, Wrapper
from compat.checkpoint.options import option
from compat.checkpoint.policy import assumptions
from compat.checkpoint.sources.saved import shard_signs
from compat.checkpoint.sources.saved.envelope import Weights
from compat.checkpoint.sources.saved.shard_signs import key_of_unit, module_order
from compat.checkpoint.sources.schemes.experts import Experts
from compat.checkpoint.sources.schemes.fsdp import world_size
from compat.checkpoint.sources.schemes.fsdp.other_keys import add_other_keys, ask_for_metadata, tie
from compat.checkpoint.sources.schemes.fsdp.wrapping import layout_from_model
from compat.checkpoint.sources.schemes.order import restore_order
from compat.checkpoint.sources.schemes.scheme import Joined, RankWeights, Scheme
from compat.checkpoint.tensors.compare import sample


def _join(checkpoint: Checkpoint, saved: RankWeights) -> Joined:
    """Chain the ranks' shards of each unit, and cut the unit's parameters out of that chain."""
    shards, layouts, findings = saved.ranks, saved.layouts, checkpoint.findings
    tensors = shards.map(lambda weights: weights.tensors)
    with blaming(shards.files[0]):
        layout = _layout(checkpoint, shards, layouts)
    experts = Experts(saved, _plain_shapes(shards.first, layout), findings)
    placements = _place(checkpoint, layout, saved, experts)
    _require_ranks_in_order(
        checkpoint, tensors, layouts, [placed.unit for placed in placements if placed.held is Held.SHARDED]
    )
    for placed in placements:
        checkpoint.weights |= placed.unflatten([rank[placed.unit.key] for rank in tensors.values])
    _add_ties(checkpoint, layout, experts, saved.ties)
    placements += add_other_keys(checkpoint, saved, layout, placements, experts)
    _compare_whole_units(tensors, placements, experts, findings)
    if checkpoint.model is None:
        _notice_unrecorded_ties(checkpoint, layout, shards.first)
    if layouts is None or not all(names.is_flat_key(placed.unit.key) for placed in placements):
        position = {key: index for index, key in enumerate(tensors.first)}
        placements.sort(key=lambda placed: position[placed.unit.key])
    knows_order = restore_order(checkpoint, shards.first, placements, experts.by_local_name)
    experts.put_in_order(checkpoint)
    form = WeightsForm.FSDP_SHARDS if layouts is not None or len(shards) > 1 else WeightsForm.FLAT
    return Joined(form, placements, knows_order, experts.by_local_name)


def _plain_shapes(shard: Weights, layout: Layout) -> dict[str, tuple[int, ...]]:
    """The shapes of one rank's model without its wrappers."""
    units = {unit.key for unit in layout.units}
    others = {key: shape for key, shape in shard.shapes.items() if key not in units}
    return others | {member.name: member.shape for unit in layout.units for member in unit.members}


def _compare_whole_units(
    tensors: replicas.Copies, placements: list[Placed], experts: Experts, findings: Findings
) -> None:
    copied = [placed.unit.key for placed in placements if placed.held is Held.COPIED]
    replicas.compare_weights(tensors, copied, findings, 0, replicas.expert_refusal)
    for placed in placements:
        if placed.held is Held.EXPERT:
            experts.compare_copies(placed.unit.key, len(placed.expert_names))


def _add_ties(checkpoint: Checkpoint, layout: Layout, experts: Experts, stated: dict[str, str]) -> None:
    """Add the second names that the metadata records, and those that the trainer's settings state."""
    for wrapper in layout.wrappers:
        for owner, alias in wrapper.ties:
            if owner in experts.by_local_name:
                for pair in zip(experts.by_local_name[owner], experts.names(alias, wrapper.path), strict=True):
                    tie(checkpoint, *pair)
            else:
                tie(checkpoint, owner, alias)
    for alias, owner in stated.items():
        if owner in checkpoint.weights:
            tie(checkpoint, owner, alias)


def _notice_unrecorded_ties(checkpoint: Checkpoint, layout: Layout, shard: Weights) -> None:
    if not layout.records_ties and any(names.is_flat_key(unit.key) for unit in layout.units):
        checkpoint.findings.notice(
            f"Metadata of fairscale 0.3.7 and 0.3.8 does not record tied weights. If the model has any, pass "
            f"{option('model')} to get their other names."
        )
    elif empty := _empty_embeddings(checkpoint, shard):
        checkpoint.findings.notice(
            f"The files have no weights under {listing(empty, None)}. Shard metadata omits the second name of a module "
            f"that the model holds twice: if this is one, pass {option('model')} to get it."
        )


def _empty_embeddings(checkpoint: Checkpoint, shard: Weights) -> list[str]:
    modules = module_order(shard) or []
    holders = {names.parent(name) for name in (*checkpoint.weights, *modules)}
    return [module for module in modules if assumptions.OFTEN_SHARED_MODULE.search(module) and module not in holders]


def _layout(checkpoint: Checkpoint, shards: Ranked[Weights], layouts: Ranked[Layout] | None) -> Layout:
    """The wrappers and their units: from the shard metadata, or else from the user's model."""
    if layouts is None:
        if checkpoint.model is None:
            cause = "holds flat parameters or shards, and no metadata with their names and shapes"
            raise MissingError(cause, advice=ask_for_metadata())
        layout = layout_from_model(shards.first, checkpoint.model, len(shards))
        if any(len(unit.members) > 1 for unit in layout.units):
            checkpoint.findings.assume(
                f"The flat parameters are cut in the order of {checkpoint.model.description}. The files confirm only "
                "their total lengths, and not the order of parameters of equal size."
            )
        return layout
    wrappers = [
        replace(wrapper, units=tuple(replace(unit, key=key_of_unit(unit.key, shards.first)) for unit in wrapper.units))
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


def _place(checkpoint: Checkpoint, layout: Layout, saved: RankWeights, experts: Experts) -> list[Placed]:
    """Say of each unit how the ranks hold it: in shards, as copies, or as each rank's expert."""
    tensors = saved.ranks.map(lambda weights: weights.tensors)
    placements = []
    for wrapper in layout.wrappers:
        whole = {unit.key for unit in wrapper.units if _is_whole(unit, wrapper, layout, saved)}
        is_kept_by_rank = saved.keep_experts and any(replicas.is_unequal(tensors, key) for key in whole)
        for unit in wrapper.units:
            path = wrapper.path or names.parent(unit.key)
            is_numbered = [experts.is_numbered(member.name) for member in unit.members]
            if unit.key in whole and (is_kept_by_rank or (is_numbered and all(is_numbered))):
                placements.append(Placed.expert(unit, path, functools.partial(experts.names, path=path)))
            else:
                placements.append(Placed(unit, Held.COPIED if unit.key in whole else Held.SHARDED, path))
    if shared := [
        placed.unit.key
        for placed in placements
        if placed.held is Held.SHARDED and any(map(experts.is_numbered, placed.names))
    ]:
        experts.notice_sharded(checkpoint, shared)
    return placements


def _is_whole(unit: Unit, wrapper: Wrapper, layout: Layout, saved: RankWeights) -> bool:
    """Whether each rank has all of a unit, and not a shard of it."""
    shards = saved.ranks
    if shards.first.tensors[unit.key].numel != unit.numel:
        return False
    if unit.numel > 1 or len(shards) == 1:
        return True
    # A shard of one element and a copy have the same length.
    tensors = shards.map(lambda weights: weights.tensors)
    return wrapper.expert or unit.key in shards.first.per_rank or _is_unpadded(unit, layout, saved.layouts, tensors)


def _is_unpadded(unit: Unit, layout: Layout, layouts: Ranked[Layout] | None, tensors: replicas.Copies) -> bool:
    if layouts is None or layouts.values[-1] == layouts.first:
        return any(sample(tensors.first[unit.key])) and not replicas.is_unequal(tensors, unit.key)
    return layouts.values[-1].units[layout.units.index(unit)].padding == 0


def _require_ranks_in_order(
    checkpoint: Checkpoint, tensors: replicas.Copies, layouts: Ranked[Layout] | None, sharded: list[Unit]
) -> None:
    """Refuse shards that are too few, copies of each other, or in another order than their padding shows."""
    findings = checkpoint.findings
    hint = f" If the files are right, then {option('model')} is not the saving run's model." if layouts is None else ""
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


SCHEME = Scheme(recognise=shard_signs.is_local, needs_other_ranks=shard_signs.is_partial, join=_join)
