"""fairseq's models with learned positions and a norm on the embedding: BART, and with norms before each block mBART."""

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.models import fairseq_settings as fairseq
from compat.checkpoint.models.config import Config
from compat.checkpoint.models.export import layer_norm, require_shapes, with_new_tensors
from compat.checkpoint.models.fairseq import transformer
from compat.checkpoint.models.fairseq.classifier import classifier_of
from compat.checkpoint.models.fairseq_settings import Settings
from compat.checkpoint.tensors.lazy import Zeros
from compat.checkpoint.transforms import naming


def _translate(checkpoint: Checkpoint, config: Config, settings: Settings) -> Checkpoint:
    transformer.derive_both_sides(config, checkpoint, settings)
    width, is_mbart = config.size("d_model"), fairseq.is_norm_first(checkpoint, "decoder")
    classifier = classifier_of(checkpoint, config, settings, width)
    task = "ForSequenceClassification" if classifier else "ForConditionalGeneration"
    config.derive(model_type="mbart" if is_mbart else "bart", architectures=[("MBart" if is_mbart else "Bart") + task])
    outer = layer_norm("layernorm_embedding", width) | (layer_norm("layer_norm", width) if is_mbart else {})
    outer["embed_positions.weight"] = (config.size("max_position_embeddings") + 2, width)
    shapes = transformer.both_sides(config, outer) | {transformer.EMBEDDING: (config.size("vocab_size"), width)}
    checkpoint = transformer.with_one_embedding(checkpoint, config, settings)
    require_shapes(
        checkpoint, shapes | (classifier.shapes if classifier else {}), f"a model of type {config['model_type']}"
    )
    checkpoint = transformer.with_shared_embedding_named(checkpoint)
    if classifier is not None:
        return naming.renamed(checkpoint, lambda name: name.replace(classifier.path, "classification_head"))
    bias = Zeros(checkpoint.weights["model.shared.weight"].dtype, (1, config["vocab_size"]))
    return with_new_tensors(checkpoint, {"final_logits_bias": bias}, "zeros, since fairseq has none")


def _fits(checkpoint: Checkpoint) -> bool:
    return transformer.has_encoder(checkpoint) and transformer.has_learned_positions(checkpoint)


FAMILY = transformer.family("bart", _fits, _translate)
