"""fairseq's translation models with norms before each block and sinusoidal positions: M2M-100 and NLLB."""

import functools

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.layouts.experts import gate_rows
from compat.checkpoint.models.config import Config
from compat.checkpoint.models.export import layer_norm, require_shapes
from compat.checkpoint.models.fairseq import experts, transformer
from compat.checkpoint.models.fairseq_settings import Settings
from compat.checkpoint.transforms import naming


def _translate(checkpoint: Checkpoint, config: Config, settings: Settings) -> Checkpoint:
    transformer.derive_both_sides(config, checkpoint, settings)
    outer = layer_norm("layer_norm", config.size("d_model"))
    if has_experts := bool(gate_rows(checkpoint.shapes)):
        config.derive(model_type="nllb-moe", architectures=["NllbMoeForConditionalGeneration"])
        experts.derive(config, checkpoint, settings)
        shapes = transformer.both_sides(config, outer, functools.partial(experts.shapes_in_layer, config))
    else:
        config.derive(model_type="m2m_100", architectures=["M2M100ForConditionalGeneration"])
        shapes = transformer.both_sides(config, outer)
    checkpoint = transformer.with_one_embedding(checkpoint, config, settings)
    shapes[transformer.EMBEDDING] = (config.size("vocab_size"), config.size("d_model"))
    require_shapes(checkpoint, shapes, f"a model of type {config['model_type']}")
    if has_experts:
        checkpoint = naming.renamed(checkpoint, experts.new_name)
    return transformer.with_shared_embedding_named(checkpoint)


FAMILY = transformer.family("fairseq", transformer.has_encoder, _translate)
