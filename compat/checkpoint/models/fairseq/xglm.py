"""fairseq's language model with norms before each block and sinusoidal positions: XGLM."""

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.models import fairseq_settings as fairseq
from compat.checkpoint.models.config import MOST_LAYERS, Config, unsupported
from compat.checkpoint.models.export import layer_norm, require_shapes, tie_head, within
from compat.checkpoint.models.fairseq import transformer
from compat.checkpoint.models.fairseq_settings import Settings
from compat.checkpoint.transforms import naming

_RENAMES = {r"decoder\.output_projection\.": "lm_head.", r"decoder\.": "model."}
_NOT_IN_XGLM = ("moe_freq", "decoder_moe_freq", "layernorm_embedding", "no_decoder_final_norm")


def _translate(checkpoint: Checkpoint, config: Config, settings: Settings) -> Checkpoint:
    fairseq.refuse_settings(settings, _NOT_IN_XGLM)
    if not fairseq.is_norm_first(checkpoint, "decoder"):
        raise unsupported("decoder_normalize_before", False, "transformers' xglm")
    config.require("attention_heads", settings.get("decoder_attention_heads"), "decoder_attention_heads")
    config.derive(
        model_type="xglm",
        architectures=["XGLMForCausalLM"],
        num_layers=fairseq.layer_count(checkpoint, settings, "decoder"),
        ffn_dim=fairseq.hidden_size(checkpoint, settings, "decoder"),
    )
    fairseq.derive_positions(config, [settings.get("max_target_positions") or settings.get("tokens_per_sample")], 2048)
    config.require_whole_heads("d_model", "attention_heads")
    width, vocabulary = config.size("d_model"), config.size("vocab_size")
    layer = fairseq.attention_with_norm("self_attn", width) | layer_norm("final_layer_norm", width)
    layer |= fairseq.feed_forward(width, config.size("ffn_dim"))
    shapes = {"embed_tokens.weight": (vocabulary, width), **layer_norm("layer_norm", width)}
    for number in range(config.size("num_layers", MOST_LAYERS)):
        shapes |= within(f"layers.{number}", layer)
    if transformer.PROJECTION in checkpoint.weights or not settings.get("share_decoder_input_output_embed", True):
        shapes["output_projection.weight"] = (vocabulary, width)
    require_shapes(checkpoint, within("decoder", shapes), "an XGLM")
    checkpoint = naming.renamed(checkpoint, lambda name: naming.new_name(name, _RENAMES))
    return tie_head(checkpoint, config, "model.embed_tokens.weight")


FAMILY = transformer.family("xglm", lambda checkpoint: not transformer.has_encoder(checkpoint), _translate)
