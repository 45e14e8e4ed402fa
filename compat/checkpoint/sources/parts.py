"""Assemble each tensor-parallel part, and merge them. Most checkpoints have one."""

from dataclasses import replace

from compat.checkpoint import models
from compat.checkpoint.contents import Checkpoint, Findings
from compat.checkpoint.errors import MismatchError, MissingError, blaming
from compat.checkpoint.layouts.splits import Split
from compat.checkpoint.models.part_rules import PartRules
from compat.checkpoint.models.split_rules import Shapes
from compat.checkpoint.options import Reading
from compat.checkpoint.plain_model import PlainModel
from compat.checkpoint.ranked import Ranked, first_difference
from compat.checkpoint.sources.assembly import assemble
from compat.checkpoint.sources.discovery import same_save
from compat.checkpoint.sources.discovery.part_files import PartFiles, part_layouts, part_weights
from compat.checkpoint.sources.saved import shard_signs
from compat.checkpoint.transforms.merging import merge_parts


def read_parts(parts: Ranked[PartFiles], model: PlainModel | None, reading: Reading, findings: Findings) -> Checkpoint:
    if len(parts) == 1 and not parts.is_numbered:
        checkpoint = assemble(parts.first, model, reading, findings)
        if model is None and (count := models.part_count(checkpoint.shapes)) > 1:
            raise parts.incomplete(count, " If this is a whole model with such shapes, say so with --model.")
        return checkpoint
    same_save.require_same_marks([part.main for part in parts.values])
    with blaming(parts.files[0]):
        own_model = _model_of_one_part(parts, model, reading)
    assembled = parts.map(lambda part: assemble(part, own_model, reading, findings, len(parts) > 1))
    with blaming(parts.files[0]):
        checkpoint = _merged(assembled, reading)
    if (family := models.recognise(checkpoint.shapes)) is not None:
        findings.notice(family.next_step)
    checkpoint.model = model
    return checkpoint


def _merged(parts: Ranked[Checkpoint], reading: Reading) -> Checkpoint:
    first = parts.first
    known = PartRules.find(reading.tensor_parallel, first.shapes)
    if len(parts) == 1:
        _require_all_parts(parts, known)
        return first
    parts.require_same(
        lambda part: dict.fromkeys(part.weights), lambda *pair: f"another model ({first_difference(*pair)})"
    )
    rules = known.for_each(first.shapes, first.ties, len(parts))
    _require_all_parts(parts, known)
    return merge_parts(parts, rules)


def _require_all_parts(parts: Ranked[Checkpoint], known: PartRules) -> None:
    count = known.family.part_count(parts.first.shapes) if known.family and known.own is None else None
    if count is not None and count > len(parts):
        raise parts.incomplete(count)
    parts.require_complete()


def _model_of_one_part(parts: Ranked[PartFiles], model: PlainModel | None, reading: Reading) -> PlainModel | None:
    """`--model` describes the whole model, and each part has its share of that."""
    weights, layouts = part_weights(parts.first, model), part_layouts(parts.first)
    is_bare = layouts is None and bool(weights.values) and shard_signs.is_local(weights.first, None, None)
    if is_bare and model is None:
        raise MissingError(
            "is a flat tensor-parallel part without metadata, so it has no names or shapes",
            advice="Pass --model for the whole model. Each part's shapes then follow from the plan: OPT's and Llama's "
            "are built in, and others come from --tensor-parallel PLAN.json.",
        )
    if model is None or len(parts) == 1:
        return model
    held = {} if is_bare else weights.first.shapes
    return _share_of(model, PartRules.find(reading.tensor_parallel, model.shapes), len(parts), held)


def _share_of(model: PlainModel, known: PartRules, count: int, held: Shapes) -> PlainModel:
    """The model of one of `count` parts. `held` are the shapes in a part's file, which some rules depend on."""
    shapes = model.shapes
    seen = {name: shape for name, shape in held.items() if name in shapes and len(shape) == len(shapes[name]) > 1}
    parameters = {}
    for name, rule in known.for_each({**shapes, **seen}, model.ties, count).items():
        shape = list(shapes[name])
        if isinstance(rule, Split):
            if shape[rule.dim] % (count * rule.blocks):
                cause = f"the model's {name} of shape {shape} does not divide into {count} parts on dim {rule.dim}"
                raise MismatchError(cause, advice="Check for missing parts, --model and the plan.")
            shape[rule.dim] //= count
        parameters[name] = model.parameters[name]._replace(shape=tuple(shape))
    return replace(model, parameters=parameters)
