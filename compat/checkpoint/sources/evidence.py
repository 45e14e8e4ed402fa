"""What one file's content shows about the others: whether it is a whole model, a shard, or a tensor-parallel part."""

import math

from compat.checkpoint import models
from compat.checkpoint.descriptions.plain_model import PlainModel
from compat.checkpoint.options import Reading
from compat.checkpoint.sources.saved.envelope import Envelope, Weights
from compat.checkpoint.sources.saved.shard_signs import without_wrappers
from compat.checkpoint.sources.schemes import needs_other_ranks


def models_in(envelope: Envelope) -> list[Weights]:
    """The state dicts of a file. Where no name or record shows one, a dict of tensors with a matrix in it counts."""
    held = [weights for weights in envelope.weights.values() if weights.tensors]
    certain = [weights for weights in held if weights.is_certain]
    if certain or envelope.layouts:
        return certain
    return [weights for weights in held if any(len(shape) > 1 for shape in weights.shapes.values())]


def is_shard(envelope: Envelope, model: PlainModel | None) -> bool:
    """Whether a file's weights are of no use without other ranks' files."""
    certain = [weights for weights in envelope.weights.values() if weights.is_certain]
    return any(needs_other_ranks(weights, envelope.layouts.values(), model) for weights in certain)


def is_part(envelope: Envelope, reading: Reading) -> bool:
    """Whether a numbered file is a part, whatever its name calls it: by a known model's shapes, or by a plan."""
    if is_shard(envelope, reading.model):
        return False
    has_shapes_of_a_part = any(models.part_count(weights.shapes) > 1 for weights in envelope.weights.values())
    return has_shapes_of_a_part or reading.tensor_parallel is not None


def is_whole_model(envelope: Envelope, model: PlainModel | None) -> bool:
    """Whether a file's weights are neither a shard nor, as far as their shapes show, a tensor-parallel part."""
    held = models_in(envelope)
    if not held or is_shard(envelope, model):
        return False
    if model is None:
        return all(models.part_count(weights.shapes) == 1 for weights in held)
    return not all(_is_a_part_of(without_wrappers(weights, model), model) for weights in held)


def shows_part_count(envelope: Envelope, model: PlainModel | None) -> bool:
    """Whether a missing part would be noticed without a look at the names."""
    for weights in models_in(envelope):
        family = models.recognise(weights.shapes)
        if family is not None and family.part_count(weights.shapes) is not None:
            return True
    return model is not None


def _is_a_part_of(weights: Weights, model: PlainModel) -> bool:
    shapes = model.shapes
    cut = [(held, shapes[name]) for name, held in weights.shapes.items() if shapes.get(name, held) != held]
    return bool(cut) and all(0 < math.prod(held) < math.prod(whole) for held, whole in cut)
