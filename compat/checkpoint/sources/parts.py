"""Assemble each tensor-parallel part, and merge them. Most checkpoints have one."""

from dataclasses import replace

from compat.checkpoint import models
from compat.checkpoint.combining.ranked import Ranked, first_difference
from compat.checkpoint.contents.checkpoint import Checkpoint, Findings, WeightsForm
from compat.checkpoint.descriptions.plain_model import PlainModel
from compat.checkpoint.errors import MismatchError, MissingError, blaming
from compat.checkpoint.layouts.splits import REPLICATED, Split
from compat.checkpoint.models.part_rules import PartRules
from compat.checkpoint.models.split_rules import Shapes
from compat.checkpoint.options import Reading, option
from compat.checkpoint.sources.assembly import assemble
from compat.checkpoint.sources.extra import report_differences
from compat.checkpoint.sources.flat_parts import model_from_settings
from compat.checkpoint.sources.save import Save
from compat.checkpoint.sources.saved import same_save, shard_signs
from compat.checkpoint.sources.saved.part_files import PartFiles, part_layouts, part_weights
from compat.checkpoint.transforms.merging import experts_of_one_part, merge_parts


def read_parts(parts: Ranked[PartFiles], save: Save, reading: Reading, findings: Findings) -> Checkpoint:
    """Make one checkpoint of a save's parts, and refuse one that lacks a part.

    `reading.model` is a `PlainModel` or None.
    """
    model = reading.model
    if len(parts) > 1:
        same_save.require_same_marks([part.main for part in parts.values])
    with blaming(parts.files[0]):
        model_of_part = _model_of_one_part(parts, model, reading)
    assembled = parts.map(lambda part: assemble(part, model_of_part, reading, findings, len(parts) > 1))
    is_ours = parts.first.main.first.is_native
    with blaming(parts.files[0]):
        family = models.recognise(assembled.first.shapes)
        if family is not None and not is_ours:
            family.review(assembled.first)
        if len(parts) > 1 or parts.is_numbered:
            checkpoint = _merged(assembled, save, reading)
            report_differences(checkpoint, parts.map(lambda part: part.main.first))
        else:
            checkpoint = assembled.first
            stated = family and family.stated_part_count(checkpoint.shapes, save.side_files)
            count = stated or models.part_count(checkpoint.shapes)
            if model is None and not is_ours and count > 1:
                hint = f" If this is a whole model with such shapes, say so with {option('model')}."
                findings.lack(parts.incomplete(count, hint))
    if len(parts) == 1 and reading.tensor_parallel is not None:  # it may say how to cut the output
        part_rules = PartRules.find(reading.tensor_parallel, checkpoint.shapes)
        checkpoint.origin.splits = part_rules.own_rules_for(checkpoint.shapes)
    checkpoint.model = model
    return checkpoint


def _merged(parts: Ranked[Checkpoint], save: Save, reading: Reading) -> Checkpoint:
    """Merge the parts by the user's plan, or by the rules of their model's family."""
    first = parts.first
    part_rules = PartRules.find(reading.tensor_parallel, first.shapes)
    experts = experts_of_one_part(parts)
    common = parts.map(lambda part: {name: shape for name, shape in part.shapes.items() if name not in experts})
    common.require_same(dict.fromkeys, lambda *pair: f"another model ({first_difference(*pair)})")
    rules = part_rules.for_each(common.first, first.ties, _one_of(len(parts))) if len(parts) > 1 else {}
    _require_all_parts(
        parts, save, part_rules, is_confirmed=reading.model is not None or reading.tensor_parallel is not None
    )
    first.origin.splits = rules
    return merge_parts(parts, rules) if len(parts) > 1 else first


def _require_all_parts(parts: Ranked[Checkpoint], save: Save, part_rules: PartRules, is_confirmed: bool) -> None:
    """Compare the number of files with what the shapes show, and with what the files beside them state."""
    shapes = parts.first.shapes
    if part_rules.family is not None and not part_rules.own_rules_suffice(shapes):
        shown, stated = (
            part_rules.family.part_count(shapes),
            part_rules.family.stated_part_count(shapes, save.side_files),
        )
        is_believed = stated == len(parts) or not is_confirmed
        count = shown or stated
        if stated and is_believed and (shown or 0) < stated:
            count = stated
        if count is not None and count > len(parts):
            parts.first.findings.lack(parts.incomplete(count))
        if count is not None and count < len(parts) and not is_confirmed:
            _refuse_surplus_parts(parts, save, count)
    if (refusal := parts.refusal_of_gaps()) is not None:
        parts.first.findings.lack(refusal)


def _refuse_surplus_parts(parts: Ranked[Checkpoint], save: Save, count: int) -> None:
    shown = "a whole model" if count == 1 else f"one of {count} parts"
    is_sharded = parts.first.origin.weights_form is WeightsForm.FSDP_SHARDS and parts.first.origin.ranks > 1
    if is_sharded and save.weights is not None and save.weights.is_named_as_parts:
        # Files that are numbered by part and by shard come from a trainer, and not from runs that were put together.
        parts.first.findings.assume(f"The files are {len(parts)} parts as their names say, in the shapes of {shown}.")
        return
    raise MismatchError(
        f"has the shapes of {shown}, and is named like one of {len(parts)} tensor-parallel parts",
        advice="If the files are from different runs, name one, and rename it if its name calls it a part. If they are "
        f"the parts of a model with such shapes, say so with {option('tensor_parallel')} or {option('model')}.",
    )


def _model_of_one_part(parts: Ranked[PartFiles], model: PlainModel | None, reading: Reading) -> PlainModel | None:
    """`--model` describes the whole model, and each part has its share of that."""
    is_numbered = len(parts) > 1 or parts.is_numbered
    is_bare = is_numbered and _lacks_shapes(parts, reading)
    if model is not None and len(parts) > 1:
        held = {} if is_bare else part_weights(parts.first, model).first.shapes
        model = _share_of(model, PartRules.find(reading.tensor_parallel, model.shapes), len(parts), held)
    model = model_from_settings(parts, model)
    if is_bare and model is None:
        raise MissingError(
            "is a flat tensor-parallel part without metadata, so it has no names or shapes",
            advice=f"Pass {option('model')} for the whole model. Each part's shapes then follow from the plan: OPT's "
            f"and Llama's are built in, and others come from {option('tensor_parallel', 'PLAN.json')}.",
        )
    return model


def _lacks_shapes(parts: Ranked[PartFiles], reading: Reading) -> bool:
    """Whether the parts are flat or sharded, and have no metadata. Parts that only hold vectors are marked as whole."""
    weights = part_weights(parts.first, None)
    if (
        not weights.values
        or parts.first.cuts_rows
        or part_layouts(parts.first) is not None
        or not shard_signs.is_local(weights.first, None, None)
    ):
        return False
    if len(weights) > 1 or shard_signs.has_flat_keys(weights.first) or shard_signs.wrapper_paths(weights.first):
        return True
    # A shard makes vectors of matrices too. Norms are the weights that every part has whole, and those are compared.
    shapes = weights.first.shapes
    part_rules = PartRules.find(reading.tensor_parallel, shapes)
    vectors = [name for name, shape in shapes.items() if len(shape) == 1 and name.endswith("weight")]
    if any(part_rules.rule_for(name, shapes) != REPLICATED for name in vectors):
        return True
    for part in parts.values:
        part.holds_whole_tensors = True
    return False


def _share_of(model: PlainModel, part_rules: PartRules, count: int, held: Shapes) -> PlainModel:
    """The model of one of `count` parts. `held` are the shapes in a part's file, which some rules depend on."""
    shapes = model.shapes
    seen = {name: shape for name, shape in held.items() if name in shapes and len(shape) == len(shapes[name]) > 1}
    parameters = {}
    for name, rule in part_rules.for_each({**shapes, **seen}, model.ties, _one_of(count)).items():
        shape = list(shapes[name])
        if isinstance(rule, Split):
            if shape[rule.dim] % (count * rule.units):
                cause = f"the model's {name} of shape {shape} does not divide into {count} parts on dim {rule.dim}"
                raise MismatchError(cause, advice=f"Check for missing parts, {option('model')} and the plan.")
            shape[rule.dim] //= count
        parameters[name] = model.parameters[name]._replace(shape=tuple(shape))
    return replace(model, parameters=parameters)


def _one_of(count: int) -> str:
    return f"is one of {count} tensor-parallel parts"
