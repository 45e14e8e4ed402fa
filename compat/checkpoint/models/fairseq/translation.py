"""fairseq's transformers in the form of transformers: m2m_100, nllb-moe, mbart and xglm."""

from dataclasses import replace

from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.layouts.experts import gate_rows
from compat.checkpoint.models import fairseq_settings as fairseq
from compat.checkpoint.models.config import Config, Entries, unsupported
from compat.checkpoint.models.export import (
    HEAD,
    Export,
    Shapes,
    exported,
    layer_norm,
    require_shapes,
    require_tensors,
    rows_of,
    tie_head,
    within,
)
from compat.checkpoint.models.fairseq import experts
from compat.checkpoint.models.fairseq_settings import Settings
from compat.checkpoint.tensors.lazy import Zeros
from compat.checkpoint.transforms import cutting, naming, ties

_SIDES = ("encoder", "decoder")
_EMBEDDING, _PROJECTION = "decoder.embed_tokens.weight", "decoder.output_projection.weight"
_CLASSES = {
    "m2m_100": "M2M100ForConditionalGeneration",
    "nllb-moe": "NllbMoeForConditionalGeneration",
    "mbart": "MBartForConditionalGeneration",
    "xglm": "XGLMForCausalLM",
}
_XGLM_NAMES = {r"decoder\.output_projection\.": "lm_head.", r"decoder\.": "model."}
_SEQ2SEQ_NAMES = {r"decoder\.embed_tokens\.": "model.shared.", r"(encoder|decoder)\.": r"model.\1."}
_NOT_IN_XGLM = ("moe_freq", "decoder_moe_freq", "layernorm_embedding", "no_decoder_final_norm")
_MOST_LAYERS = 10_000


def to_transformers(checkpoint: Checkpoint, given: Entries) -> Export | None:
    if not fairseq.has_fairseqs_names(checkpoint):
        return None
    settings, config = fairseq.settings_of(checkpoint), Config(given, checkpoint.findings)
    fairseq.refuse_settings(settings)
    require_tensors(checkpoint, [_EMBEDDING], "a transformer of fairseq")
    checkpoint = cutting.unfuse(fairseq.without_bookkeeping(checkpoint), "qkv_proj", ("k_proj", "v_proj", "q_proj"))
    fairseq.derive_activation(config, settings)
    if config["activation_function"] == "gelu" and "moe_freq" in settings:  # fairseq's moe and nllb branches
        config.assume("activation_function", "gelu", "the exact one; a fused kernel computes gelu_new")
    fairseq.derive_dropout(config, settings, "dropout", "attention_dropout", "activation_dropout")
    config.require(
        "scale_embedding", not settings.get("no_scale_embedding") if settings else None, "no_scale_embedding"
    )
    config.derive(vocab_size=rows_of(checkpoint, _EMBEDDING), pad_token_id=1, bos_token_id=0, eos_token_id=2)
    config.derive(
        d_model=settings.get("decoder_embed_dim", rows_of(checkpoint, _EMBEDDING, 1)), decoder_start_token_id=2
    )
    has_encoder = any(name.startswith("encoder.") for name in checkpoint.weights)
    if not has_encoder:
        fairseq.refuse_settings(settings, _NOT_IN_XGLM)
    fairseq.require_stated_modules(checkpoint, settings)
    checkpoint = (_translation_model if has_encoder else _language_model)(checkpoint, config, settings)
    checkpoint.findings.notice(
        "The output has no tokenizer. Use that of the same model from transformers, or fairseq's own."
    )
    return exported(checkpoint, config, {})


def _language_model(checkpoint: Checkpoint, config: Config, settings: Settings) -> Checkpoint:
    _require_norm_first(checkpoint, settings, "decoder")
    _set_type(config, "xglm")
    config.require("attention_heads", settings.get("decoder_attention_heads"), "decoder_attention_heads")
    config.derive(
        num_layers=fairseq.layer_count(checkpoint, settings, "decoder"),
        ffn_dim=_hidden(checkpoint, settings, "decoder"),
    )
    _derive_positions(config, [settings.get("max_target_positions") or settings.get("tokens_per_sample")], 2048)
    fairseq.require_whole_heads(config, "d_model", "attention_heads")
    width, vocabulary = config.size("d_model"), config.size("vocab_size")
    layer = fairseq.attention_with_norm("self_attn", width) | layer_norm("final_layer_norm", width)
    layer |= fairseq.feed_forward(width, config.size("ffn_dim"))
    shapes = {"embed_tokens.weight": (vocabulary, width), **layer_norm("layer_norm", width)}
    for number in range(config.size("num_layers", _MOST_LAYERS)):
        shapes |= within(f"layers.{number}", layer)
    if _PROJECTION in checkpoint.weights or not settings.get("share_decoder_input_output_embed", True):
        shapes["output_projection.weight"] = (vocabulary, width)
    require_shapes(checkpoint, within("decoder", shapes), "an XGLM")
    checkpoint = naming.renamed(checkpoint, lambda name: naming.new_name(name, _XGLM_NAMES))
    return tie_head(checkpoint, config, "model.embed_tokens.weight", HEAD)


def _translation_model(checkpoint: Checkpoint, config: Config, settings: Settings) -> Checkpoint:
    kind = _type_of(checkpoint)
    _set_type(config, kind)
    config.derive(is_encoder_decoder=True, tie_word_embeddings=True, encoder_layerdrop=0.0, decoder_layerdrop=0.0)
    for side in _SIDES:
        _require_norm_first(checkpoint, settings, side)
        config.require(f"{side}_attention_heads", settings.get(f"{side}_attention_heads"), f"{side}_attention_heads")
        config.derive(**{f"{side}_layers": fairseq.layer_count(checkpoint, settings, side)})
        config.derive(**{f"{side}_ffn_dim": _hidden(checkpoint, settings, side)})
        fairseq.require_whole_heads(config, "d_model", f"{side}_attention_heads")
    if kind == "mbart":
        config.derive(max_position_embeddings=(rows_of(checkpoint, "decoder.embed_positions.weight") or 0) - 2)
    else:
        _derive_positions(config, [settings.get(f"max_{own}_positions") for own in ("source", "target")], 1024)
    if kind == "nllb-moe":
        experts.derive(config, checkpoint, settings)
    checkpoint = _with_one_embedding(checkpoint, config, settings)
    shapes = {_EMBEDDING: (config.size("vocab_size"), config.size("d_model"))}
    require_shapes(
        checkpoint,
        shapes | _stack(config, kind, "encoder") | _stack(config, kind, "decoder"),
        f"a model of type {kind}",
    )
    if kind == "nllb-moe":
        checkpoint = naming.renamed(checkpoint, experts.new_name)
    checkpoint = naming.renamed(checkpoint, lambda name: naming.new_name(name, _SEQ2SEQ_NAMES))
    if kind != "mbart":
        return checkpoint
    bias = Zeros(checkpoint.weights["model.shared.weight"].dtype, (1, config["vocab_size"]))  # fairseq has none
    return replace(checkpoint, weights={**checkpoint.weights, "final_logits_bias": bias})


def _type_of(checkpoint: Checkpoint) -> str:
    has_learned_positions = "decoder.embed_positions.weight" in checkpoint.weights
    has_embedding_norm = "decoder.layernorm_embedding.weight" in checkpoint.weights
    if has_learned_positions != has_embedding_norm:
        described = f"{has_learned_positions} and layernorm_embedding={has_embedding_norm}"
        raise unsupported("decoder_learned_pos", described, "transformers")
    if gate_rows(checkpoint.shapes):
        return "nllb-moe"
    return "mbart" if has_learned_positions else "m2m_100"


def _set_type(config: Config, kind: str) -> None:
    config.derive(model_type=kind, architectures=[_CLASSES[kind]])


def _require_norm_first(checkpoint: Checkpoint, settings: Settings, side: str) -> None:
    """Only a stack that normalises before each block has a last norm."""
    if not settings.get(f"{side}_normalize_before", f"{side}.layer_norm.weight" in checkpoint.weights):
        raise unsupported(f"{side}_normalize_before", False, "transformers' m2m_100, mbart and xglm")


def _hidden(checkpoint: Checkpoint, settings: Settings, side: str) -> object:
    held = (name for name in checkpoint.weights if name.startswith(f"{side}.") and name.endswith("fc1.weight"))
    return settings.get(f"{side}_ffn_embed_dim", rows_of(checkpoint, next(held, "")))


def _derive_positions(config: Config, stated: list[object], published: int) -> None:
    if lengths := [length for length in stated if type(length) is int]:
        config.derive(max_position_embeddings=max(lengths))
    else:
        config.assume("max_position_embeddings", published, "as in the published models")


def _with_one_embedding(checkpoint: Checkpoint, config: Config, settings: Settings) -> Checkpoint:
    """These models have one matrix for the encoder's tokens, the decoder's and the output."""
    others = ("encoder.embed_tokens.weight", _PROJECTION)
    held = [name for name in others if name in checkpoint.weights]
    is_stated = settings.get("share_all_embeddings") or (
        others[0] in held and settings.get("share_decoder_input_output_embed")
    )
    if (len(held) < len(others) and not is_stated) or not ties.are_equal(checkpoint, [_EMBEDDING, *held]):
        raise unsupported("share_all_embeddings", "False, or embeddings that differ", "transformers")
    if not config["tie_word_embeddings"]:
        raise unsupported("tie_word_embeddings", False, "this conversion")
    return ties.only_once(checkpoint, held)


def _stack(config: Config, kind: str, side: str) -> Shapes:
    """The tensors of the encoder or the decoder, under fairseq's names."""
    width, hidden = config.size("d_model"), config.size(f"{side}_ffn_dim")
    shared = fairseq.attention_with_norm("self_attn", width) | layer_norm("final_layer_norm", width)
    if side == "decoder":
        shared |= fairseq.attention_with_norm("encoder_attn", width)
    shapes = layer_norm("layer_norm", width)
    if kind == "mbart":
        shapes |= layer_norm("layernorm_embedding", width)
        shapes["embed_positions.weight"] = (config.size("max_position_embeddings") + 2, width)
    for number in range(config.size(f"{side}_layers", _MOST_LAYERS)):
        is_sparse = kind == "nllb-moe" and experts.is_sparse(config, side, number)
        own = experts.shapes_of(config, width, hidden) if is_sparse else fairseq.feed_forward(width, hidden)
        shapes |= within(f"layers.{number}", shared | own)
    return within(side, shapes)
