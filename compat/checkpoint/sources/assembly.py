"""Join the ranks of one tensor-parallel part into a `Checkpoint`: first the weights, then the optimizer and `extra`."""

import functools
from dataclasses import replace

from compat.checkpoint.combining.fsdp_shards import Held
from compat.checkpoint.combining.ranked import Ranked
from compat.checkpoint.contents.advice import ONE_SAVE, ask_for_model
from compat.checkpoint.contents.checkpoint import Checkpoint, Findings, Origin, WeightsForm
from compat.checkpoint.descriptions.plain_model import PlainModel
from compat.checkpoint.errors import AmbiguousError, MismatchError, blaming
from compat.checkpoint.layouts import names
from compat.checkpoint.layouts.fsdp import Layout
from compat.checkpoint.options import Reading, option
from compat.checkpoint.policy import assumptions
from compat.checkpoint.sources.extra import read_extra
from compat.checkpoint.sources.saved import same_save, shard_signs
from compat.checkpoint.sources.saved.envelope import Weights
from compat.checkpoint.sources.saved.part_files import PartFiles, SavedAt, part_layouts, part_weights, structures
from compat.checkpoint.sources.saved.plain_data import PlainData, dotted
from compat.checkpoint.sources.saved.saved_optimizer import SavedOptimizer, require_sound
from compat.checkpoint.sources.schemes import require_same_tensors, scheme_of
from compat.checkpoint.sources.schemes.experts import with_numbered_modules
from compat.checkpoint.sources.schemes.fsdp.replicas import one_shard_group
from compat.checkpoint.sources.schemes.optimizer_forms import Surroundings, read_optimizer
from compat.checkpoint.sources.schemes.scheme import Joined, RankWeights
from compat.checkpoint.sources.trained_names import read_as_trained


def assemble(
    part: PartFiles, model: PlainModel | None, reading: Reading, findings: Findings, is_one_of_parts: bool = False
) -> Checkpoint:
    """Make a checkpoint of one part's opened files. `model` has the shapes of that part."""
    origin = Origin(container=part.main.first.container, side_files=dict(part.side_files))
    checkpoint = Checkpoint({}, model=model, findings=findings, origin=origin)
    require_same_tensors(part_weights(part, model))
    same_step = same_save.require_same_marks(part.file_sets)
    part, saved = _rank_weights(part, model, reading, findings)
    joined = _join_weights(checkpoint, part, saved)
    checkpoint.origin.weights_form, checkpoint.origin.ranks = joined.form, max(len(saved.ranks), 1)
    has_optimizer_inside = part.optimizer is not None and part.optimizer.envelopes is part.main
    if joined.form.is_cut and not same_step and not has_optimizer_inside:
        _compare_unused_optimizers(part)
    if part.optimizer is not None:
        _add_optimizer(checkpoint, part, part.optimizer, saved, joined, same_step)
    sharded = [placed.unit for placed in joined.units or () if placed.held is Held.SHARDED]
    sizes = [saved.ranks.first.tensors[unit.key].numel for unit in sharded]
    checkpoint.extra = read_extra(checkpoint, part, {*sizes, sum(sizes)} - {0}, is_one_of_parts)
    return checkpoint


def _rank_weights(
    part: PartFiles, model: PlainModel | None, reading: Reading, findings: Findings
) -> tuple[PartFiles, RankWeights]:
    """The state dicts and the metadata that are to be joined, and the files that they are in."""
    weights, layouts = part_weights(part, model), part_layouts(part)
    if layouts is not None and weights.values:
        if model is not None and _leaves_shards_out(layouts.first, weights.first, model):
            findings.notice(
                f"The shard metadata covers only part of the model, so names and shapes come from {option('model')}."
            )
            layouts = None
        else:
            same_save.require_same_layout(layouts)
            part = one_shard_group(part, weights, layouts.first, findings)
            weights, layouts = part_weights(part, model), part_layouts(part)
    if weights.values:
        weights = weights.map(scheme_of(weights.first, None, model).with_plain_names)
    named = weights.files.index(part.named) if part.named in weights.files else 0
    saved = RankWeights(weights, layouts, reading.keep_experts, named)
    if (trainer := part.main.first.trainer) is not None:
        saved = replace(saved, ties=trainer.ties(part.settings), expert_count=trainer.expert_count(part.settings))
    return part, saved


def _state_prefixes(findings: Findings, prefixes: tuple[str, ...]) -> None:
    """A wrapper's prefix looks like the name of a model's only child. One wrapper is usual, and two alike are not."""
    if doubtful := [prefix for prefix in prefixes if prefix not in assumptions.RESERVED_PREFIXES]:
        findings.assume(
            f"The prefix {'.'.join(prefixes)}. is taken for a wrapper's, and is off all names. If {doubtful[-1]} is a "
            f"real child of the model, pass {option('model')}.",
            as_notice_too=len(doubtful) > 1,
        )


def _join_weights(checkpoint: Checkpoint, part: PartFiles, saved: RankWeights) -> Joined:
    """Put the whole weights into the checkpoint, by the scheme that recognises them."""
    if not saved.ranks.values:
        return Joined(WeightsForm.ABSENT)
    model, first = checkpoint.model, saved.ranks.first
    scheme = scheme_of(first, saved.layout, model)
    if scheme.needs_every_rank:
        _require_weights_in_every_file(part, saved.ranks)
    joined = scheme.join(checkpoint, saved)
    if model is None:
        _state_prefixes(checkpoint.findings, first.prefixes)
    of_named_file = replace(first, others=saved.ranks.values[saved.named].others)
    _keep_module_state(checkpoint, with_numbered_modules(of_named_file, saved.ranks.values, joined.experts))
    if model is not None and all(name in checkpoint.weights for name in model.owners):
        _follow_model(checkpoint, model)
        return joined._replace(knows_order=True)
    return joined


def _add_optimizer(
    checkpoint: Checkpoint, part: PartFiles, place: SavedAt, weights: RankWeights, joined: Joined, same_step: bool
) -> None:
    """Put the optimizer state into a checkpoint that has its weights.

    `same_step` says that the files' counters agree.
    """
    saved = structures(place.envelopes, "optimizers", place.at)
    with blaming(saved.files[0]):
        require_sound(saved.first, checkpoint.findings)
    if joined.units is not None:
        saved = _without_criterion(checkpoint, part, saved, len(joined.units))
    models = [state_dict for state_dict in part.main.first.weights.values() if state_dict.is_certain]
    is_alone = place.envelopes is part.main and len(models) <= 1
    wrappers = shard_signs.wrapper_paths(weights.ranks.first) if weights.ranks.values else []
    around = Surroundings(joined.units, weights.layout, wrappers, weights.ranks, is_alone, same_step, joined.experts)
    read = functools.partial(read_optimizer, saved=saved, around=around)
    with blaming(saved.files[0]):
        if part.trainer is None:
            outcome = read(checkpoint)
        else:
            outcome = read_as_trained(checkpoint, part.trainer, saved.first, read)
    if outcome.state is None and part.trainer is not None and part.trainer.optimizes_in_order:
        cause = f"has less optimizer state than the weights need, though {part.trainer.name} saves all of it"
        raise AmbiguousError(cause, file=saved.files[0], advice=ask_for_model(checkpoint))
    checkpoint.optimizer, origin = outcome
    if part.trainer is not None and part.trainer.folders and outcome.state is not None and outcome.state.names is None:
        checkpoint.findings.notice(
            f"The optimizer state has positions, and the files lack its names. For those, pass {option('model')} with "
            f"a callable that returns (model, optimizer)."
        )
    surplus = sorted(map(str, saved.first.plain_surplus))
    checkpoint.origin.optimizer = replace(origin, saved_ids=len(saved.first.entries), surplus=surplus)
    if checkpoint.optimizer is not None and not joined.knows_order:
        checkpoint.findings.notice(
            "The files do not record the order of the parameters across wrappers, and Optimizer.load_state_dict "
            f"pairs by position. Pass {option('model')} to get the model's order, or load by name, as dcp does."
        )


def _leaves_shards_out(layout: Layout, weights: Weights, model: PlainModel) -> bool:
    """A script may have saved the metadata of only one of its wrapped modules."""
    described = {shard_signs.key_of_unit(unit.key, weights) for unit in layout.units}
    others = {key: tensor.shape for key, tensor in weights.tensors.items() if key not in described}
    flat = {names.parent(key) for key in others if names.is_flat_key(key)}
    for name in model.owners:
        shape = model.parameters[name].shape
        is_cut = len(others.get(name, ())) == 1 and others[name] != shape
        if is_cut or (name not in others and names.innermost(name, flat) is not None):
            return True
    return False


def _without_criterion(
    checkpoint: Checkpoint, part: PartFiles, saved: Ranked[SavedOptimizer], unit_count: int
) -> Ranked[SavedOptimizer]:
    """The criterion is not wrapped, and is not part of the model. Like its weights, its state goes to `extra`."""
    envelope, groups = part.main.first, saved.first.plain["param_groups"]
    criterion_at = envelope.trainer and envelope.trainer.criterion_at
    criterion = envelope.weights.get(criterion_at) if criterion_at else None
    surplus = saved.first.entries[unit_count:]
    if criterion is None or len(groups) != 1 or not 0 < len(surplus) <= len(criterion.tensors):
        return saved
    saved.first.surplus["criterion_state"] = surplus
    checkpoint.findings.notice("The optimizer state of the criterion's parameters is in `extra`, as criterion_state.")

    def shortened(rank_state: SavedOptimizer) -> SavedOptimizer:
        group = {**rank_state.plain["param_groups"][0], "params": list(range(unit_count))}
        return replace(
            rank_state, ranks=[{"state": dict(enumerate(rank_state.entries[:unit_count])), "param_groups": [group]}]
        )

    return saved.map(shortened)


def _require_weights_in_every_file(part: PartFiles, weights: Ranked[Weights]) -> None:
    holders = set(weights.files)
    for file in (file for file in part.main.files if file not in holders):
        cause = f"has no weights at {dotted(part.weights_at or ())}, as {weights.files[0]} has"
        raise MismatchError(cause, file=file, advice=ONE_SAVE)


def _compare_unused_optimizers(part: PartFiles) -> None:
    """Where only the weights are wanted, the optimizer beside them is still the best sign of their step."""
    for at in part.main.first.optimizers:
        saved = structures(part.main, "optimizers", at)
        same_save.require_same_step(saved)
        same_save.require_same_schedule(saved)


def _keep_module_state(checkpoint: Checkpoint, weights: Weights) -> None:
    """Keep the modules' extra state and versions, which a state dict has beside its tensors."""
    plain = PlainData(checkpoint.findings)
    checkpoint.origin.module_state = weights.others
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
