"""OPT, as metaseq saves it.

This module says how the parts are split. `flat.py` finds the parameters in the flat files of 2022, and `translation.py`
makes the model for transformers.
"""

from typing import Any

from compat.checkpoint.layouts.splits import REPLICATED, Rule, Split
from compat.checkpoint.models import fairseq_settings
from compat.checkpoint.models.family import Family, parts_of_square, shape_of
from compat.checkpoint.models.opt import flat, translation
from compat.checkpoint.models.split_rules import Shapes, SplitRules


def is_split_as_opt(shapes: Shapes) -> bool:
    """Whether this is a transformer of fairseq or metaseq with a decoder."""
    suffixes = ("embed_tokens.weight", "self_attn.out_proj.weight", "fc1.weight", "fc2.weight")
    return all(shape_of(shapes, suffix) for suffix in suffixes) and any(
        name.startswith("decoder.layers.") for name in shapes
    )


def _recognise(shapes: Shapes) -> bool:
    """OPT is the decoder with learned positions."""
    has_encoder = any(name.startswith("encoder.layers.") for name in shapes)
    return is_split_as_opt(shapes) and not has_encoder and "decoder.embed_positions.weight" in shapes


def _output_projection(shapes: Shapes) -> Rule | None:
    """The split of the output: the embedding's if it has that shape, as a tied one has. Otherwise it is whole."""
    projection, embedding = shape_of(shapes, "output_projection.weight"), shape_of(shapes, "embed_tokens.weight")
    return Split(0) if projection == embedding else REPLICATED


_RULES: dict[str, Any] = {
    "*.qkv_proj.*": Split(0, blocks=3),
    "*.embed_tokens.weight": Split(0),
    "*.[qkv]_proj.*": Split(0),
    "*.fc1.*": Split(0),
    "*.ffn_layernorm.*": Split(0),
    "*.fc2.weight": Split(1),
    "*.out_proj.weight": Split(1),
    "*.fc2.bias": REPLICATED,
    "*.out_proj.bias": REPLICATED,
    "*.output_projection.weight": _output_projection,
    "*layer_norm*": REPLICATED,
    "*.embed_positions.*": REPLICATED,
    "*.project_in_dim.weight": REPLICATED,
    "*.project_out_dim.weight": REPLICATED,
    "*.version": REPLICATED,
}

FAMILY = Family(
    name="opt",
    recognise=_recognise,
    fits=lambda checkpoint, given: fairseq_settings.has_fairseqs_names(checkpoint),
    model_of_flat=flat.model_of_flat,
    contradiction=flat.contradiction,
    to_transformers=translation.to_transformers,
    head_counts=fairseq_settings.head_counts,
    part_count=lambda shapes: parts_of_square(shape_of(shapes, "self_attn.out_proj.weight")),
    split_rules=SplitRules("opt", _RULES),
    trained_by="metaseq",
)
