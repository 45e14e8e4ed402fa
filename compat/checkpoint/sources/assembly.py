"""One part's files as a `Checkpoint`."""

from dataclasses import replace
from typing import Any

from compat.checkpoint.advice import ONE_SAVE
from compat.checkpoint.contents import Checkpoint, Findings
from compat.checkpoint.errors import MismatchError, blaming, listing
from compat.checkpoint.layouts import names
from compat.checkpoint.layouts.fsdp import Layout
from compat.checkpoint.options import Reading
from compat.checkpoint.plain_model import PlainModel
from compat.checkpoint.ranked import Ranked
from compat.checkpoint.sources.discovery import same_save
from compat.checkpoint.sources.discovery.part_files import PartFiles
from compat.checkpoint.sources.discovery.replicas import one_shard_group
from compat.checkpoint.sources.extra import read_extra
from compat.checkpoint.sources.optimizer.forms import Surroundings, read_optimizer
from compat.checkpoint.sources.saved import shard_signs
from compat.checkpoint.sources.saved.envelope import Envelope, Weights, require_readable
from compat.checkpoint.sources.saved.plain_data import KeyPath, PlainData, dotted
from compat.checkpoint.sources.saved.saved_optimizer import SavedOptimizer, require_sound
from compat.checkpoint.sources.weights.fsdp_weights import Held, Placed, join_shards, restore_order
from compat.checkpoint.sources.weights.whole_weights import take_whole


def structures(envelopes: Ranked[Envelope], kind: str, at: KeyPath | None) -> Ranked[Any]:
    """The weights, optimizers or layouts at one path, from the files that have them."""
    holders = envelopes.where(lambda envelope: at in getattr(envelope, kind))
    return holders.map(lambda envelope: getattr(envelope, kind)[at])


def part_weights(part: PartFiles, model: PlainModel | None) -> Ranked[Weights]:
    weights = structures(part.main, "weights", part.weights_at)
    if weights.values:
        with blaming(weights.files[0]):
            require_readable(weights.first)
    return weights.map(lambda own: shard_signs.without_wrappers(own, model))


def part_layouts(part: PartFiles) -> Ranked[Layout] | None:
    return None if part.layout is None else structures(part.layout.envelopes, "layouts", part.layout.at)


def assemble(
    part: PartFiles, model: PlainModel | None, reading: Reading, findings: Findings, is_one_of_parts: bool = False
) -> Checkpoint:
    checkpoint = Checkpoint({}, model=model, findings=findings)
    weights, layouts = part_weights(part, model), part_layouts(part)
    same_save.require_same_tensors(weights)
    same_step = same_save.require_same_marks(part.file_sets)
    if layouts is not None and weights.values and model and _leaves_shards_out(layouts.first, weights.first, model):
        findings.notice("The shard metadata covers only part of the model, so names and shapes come from --model.")
        layouts = None
    layout = None if layouts is None else layouts.first
    if layouts is not None and weights.values:
        same_save.require_same_layout(layouts)
        part = one_shard_group(part, weights, layouts.first, findings)
        weights, layouts = part_weights(part, model), part_layouts(part)

    units, knows_order = None, True
    if weights.values and shard_signs.is_local(weights.first, layout, model):
        _require_weights_in_every_file(part, weights)
        units = join_shards(checkpoint, weights, layouts, reading.keep_experts)
        knows_order = restore_order(checkpoint, weights.first, units)
        if not same_step and not (part.optimizer and part.optimizer.envelopes is part.main):
            _compare_unused_optimizers(part)
    elif weights.values:
        take_whole(checkpoint, weights, layout, reading.keep_experts)
    if weights.values:
        _keep_module_state(checkpoint, weights.first)
    if model is not None and all(name in checkpoint.weights for name in model.owners):
        knows_order = True
        _follow_model(checkpoint, model)
    _describe(checkpoint, weights, units, layout)

    if part.optimizer is not None:
        saved = structures(part.optimizer.envelopes, "optimizers", part.optimizer.at)
        with blaming(saved.files[0]):
            require_sound(saved.first, findings)
        if units is not None:
            saved = _without_criterion(checkpoint, part, saved, len(units))
        models = [own for own in part.main.first.weights.values() if own.is_certain]
        is_alone = part.optimizer.envelopes is part.main and len(models) <= 1
        wrappers = shard_signs.wrapper_paths(weights.first) if weights.values else []
        around = Surroundings(units, layout, wrappers, weights, is_alone, same_step)
        checkpoint.optimizer = read_optimizer(checkpoint, saved, around)
        if checkpoint.optimizer is not None and not knows_order:
            findings.notice(
                "The files do not record the order of the parameters across wrappers, and Optimizer.load_state_dict "
                "pairs by position. Pass --model to get the model's order, or load by name, as dcp does."
            )
    sizes = [weights.first.tensors[p.unit.key].numel for p in units or () if p.held is Held.SHARDED]
    checkpoint.extra = read_extra(checkpoint, part, {*sizes, sum(sizes)} - {0}, is_one_of_parts)
    return checkpoint


def _leaves_shards_out(layout: Layout, weights: Weights, model: PlainModel) -> bool:
    """A script may have saved the metadata of only one of its wrapped modules."""
    described = {shard_signs.key_of_unit(unit.key, weights) for unit in layout.units}
    others = {key: tensor.shape for key, tensor in weights.tensors.items() if key not in described}
    flat = [names.parent(key) for key in others if names.is_flat_key(key)]
    for name in model.owners:
        shape = model.parameters[name].shape
        is_cut = len(others.get(name, ())) == 1 and others[name] != shape
        if is_cut or (name not in others and any(names.is_within(name, path) for path in flat)):
            return True
    return False


def _without_criterion(
    checkpoint: Checkpoint, part: PartFiles, saved: Ranked[SavedOptimizer], unit_count: int
) -> Ranked[SavedOptimizer]:
    """The criterion is not wrapped, and is not part of the model. Like its weights, its state goes to `extra`."""
    envelope, groups = part.main.first, saved.first.plain["param_groups"]
    criterion = envelope.weights.get(at) if (at := envelope.framework and envelope.framework.criterion_at) else None
    surplus = saved.first.entries[unit_count:]
    if criterion is None or len(groups) != 1 or not 0 < len(surplus) <= len(criterion.tensors):
        return saved
    saved.first.surplus["criterion_state"] = surplus
    checkpoint.findings.notice("The optimizer state of the criterion's parameters is in `extra`, as criterion_state.")

    def shortened(own: SavedOptimizer) -> SavedOptimizer:
        group = {**own.plain["param_groups"][0], "params": list(range(unit_count))}
        return replace(own, ranks=[{"state": dict(enumerate(own.entries[:unit_count])), "param_groups": [group]}])

    return saved.map(shortened)


def _require_weights_in_every_file(part: PartFiles, weights: Ranked[Weights]) -> None:
    for file in (file for file in part.main.files if file not in weights.files):
        cause = f"has no weights at {dotted(part.weights_at or ())}, as {weights.files[0]} has"
        raise MismatchError(cause, file=file, advice=ONE_SAVE)


def _compare_unused_optimizers(part: PartFiles) -> None:
    """Where only the weights are wanted, the optimizer beside them is still the best sign of their step."""
    for at in part.main.first.optimizers:
        saved = structures(part.main, "optimizers", at)
        same_save.require_same_step(saved)
        same_save.require_same_schedule(saved)


def _keep_module_state(checkpoint: Checkpoint, weights: Weights) -> None:
    plain = PlainData(checkpoint.findings)
    checkpoint.module_state = {key: plain.convert(value, (key,)) for key, value in weights.others.items()}
    checkpoint.module_versions = {key: plain.convert(value, (key,)) for key, value in weights.versions.items()}


def _follow_model(checkpoint: Checkpoint, model: PlainModel) -> None:
    """Take the model's order, and the tied names that the files lack."""
    for name, parameter in model.parameters.items():
        if name not in checkpoint.weights:
            checkpoint.weights[name], checkpoint.ties[name] = checkpoint.weights[parameter.owner], parameter.owner
    checkpoint.buffers |= checkpoint.weights.keys() & model.buffers.keys()
    order = dict.fromkeys([*(name for name in model.order if name in checkpoint.weights), *checkpoint.weights])
    checkpoint.weights = {name: checkpoint.weights[name] for name in order}


def _describe(
    checkpoint: Checkpoint, weights: Ranked[Weights], units: list[Placed] | None, layout: Layout | None
) -> None:
    origin = checkpoint.origin
    origin.ranks = max(len(weights), 1)
    if not weights.values:
        origin.kind = "optimizer state without weights"
    elif units is not None:
        is_fsdp = layout is not None or len(weights) > 1
        origin.kind = "FSDP shards" if is_fsdp else "flat parameters, from FlattenParamsWrapper or FSDP on one rank"
    elif shard_signs.wrapper_paths(weights.first) or layout is not None:
        origin.kind = "whole weights from FSDP"
    else:
        origin.kind = "whole weights"


def compare_with_model(checkpoint: Checkpoint, model: PlainModel, keep_experts: bool) -> None:
    shapes = {name: parameter.shape for name, parameter in model.parameters.items()}
    held = {name: tensor.shape for name, tensor in checkpoint.weights.items()}
    missing = [name for name in shapes if name not in held and not keep_experts]
    misshapen = [
        f"{n} is {list(held[n])}, not {list(shape)}" for n, shape in shapes.items() if held.get(n, shape) != shape
    ]
    if missing or misshapen:
        problem = f"it lacks {listing(missing)}" if missing else listing(misshapen, 2)
        advice = "Pass the model exactly as the saving run built it, without its wrappers."
        raise MismatchError(f"does not fit the model from --model: {problem}", advice=advice)
    if surplus := [name for name in held if name not in shapes and name not in model.buffers]:
        checkpoint.findings.notice(f"The output has tensors that the model from --model lacks: {listing(surplus)}.")
    if lacking := [name for name in model.buffers if name not in held]:
        checkpoint.findings.notice(f"The files lack buffers that the model from --model has: {listing(lacking)}.")
