"""fairseq's encoders: RoBERTa and XLM-R, and with norms before each block XLM-R XL."""

import re
from collections.abc import Iterable
from dataclasses import replace

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.models import fairseq_settings as fairseq
from compat.checkpoint.models import opt
from compat.checkpoint.models.config import MOST_LAYERS, Config, GivenConfig, unsupported
from compat.checkpoint.models.export import (
    Export,
    Shapes,
    layer_norm,
    linear,
    require_shapes,
    require_tensors,
    rows_of,
    tie_head,
    translated,
    with_new_tensors,
    within,
)
from compat.checkpoint.models.fairseq import tokenizer
from compat.checkpoint.models.fairseq.classifier import classifier_of
from compat.checkpoint.models.fairseq_settings import Settings
from compat.checkpoint.tensors.lazy import Zeros
from compat.checkpoint.transforms import naming, ties

_MODEL = "a RoBERTa"
_EMBEDDING, _POSITIONS = "encoder.embed_tokens.weight", "encoder.embed_positions.weight"
_NEW_EMBEDDING, _NEW_HEAD = "roberta.embeddings.word_embeddings.weight", "lm_head.decoder.weight"
_TOKEN_TYPES = "roberta.embeddings.token_type_embeddings.weight"
# Older files call the encoder a decoder. These lead to the names of fairseq's other encoders.
_PLAIN_NAMES = {
    r"(en|de)coder\.sentence_encoder\.emb_layer_norm\.": "encoder.layernorm_embedding.",
    r"(en|de)coder\.sentence_encoder\.": "encoder.",
    r"(en|de)coder\.lm_head\.": "lm_head.",
}
_OUTER = {
    r"encoder\.embed_tokens\.": "roberta.embeddings.word_embeddings.",
    r"encoder\.embed_positions\.": "roberta.embeddings.position_embeddings.",
    r"encoder\.layernorm_embedding\.": "roberta.embeddings.LayerNorm.",
    r"encoder\.layer_norm\.": "roberta.encoder.LayerNorm.",
    r"lm_head\.weight": _NEW_HEAD,
    r"classification_heads\.[^.]+\.": "classifier.",
}
_IN_A_LAYER = {
    "self_attn.q_proj": "attention.self.query",
    "self_attn.k_proj": "attention.self.key",
    "self_attn.v_proj": "attention.self.value",
    "self_attn.out_proj": "attention.output.dense",
    "fc1": "intermediate.dense",
    "fc2": "output.dense",
}
_NORMS_AFTER = {"self_attn_layer_norm": "attention.output.LayerNorm", "final_layer_norm": "output.LayerNorm"}
_NORMS_FIRST = {"self_attn_layer_norm": "attention.self_attn_layer_norm", "final_layer_norm": "LayerNorm"}
_LAYER = re.compile(r"encoder\.layers\.([0-9]+)\.(.+)\.(weight|bias)")
_CLASSES = {"roberta": "Roberta", "xlm-roberta": "XLMRoberta", "xlm-roberta-xl": "XLMRobertaXL"}
_CONFIG_KEYS = ("hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout", "position_embedding_type")


def _to_transformers(checkpoint: Checkpoint, given: GivenConfig) -> Export:
    settings, config = fairseq.settings_of(checkpoint), Config(given, checkpoint.findings)
    fairseq.refuse_settings(settings)
    checkpoint = fairseq.in_todays_form(naming.renamed(checkpoint, lambda name: naming.new_name(name, _PLAIN_NAMES)))
    require_tensors(checkpoint, [_EMBEDDING, _POSITIONS], _MODEL)
    is_norm_first = _is_norm_first(checkpoint, settings)
    _derive(config, checkpoint, settings)
    width, rows = config.size("hidden_size"), config.size("vocab_size")
    classifier = classifier_of(checkpoint, config, settings, width)
    if classifier is not None:
        unused = {name for name in checkpoint.weights if name.startswith("lm_head.")}
        checkpoint = naming.without(checkpoint, unused, "a classifier has no use for the head of the language model")
    elif config["hidden_act"] != "gelu":
        raise unsupported("activation_fn", config["hidden_act"], "the head of transformers' RoBERTa")
    elif not settings.get("untie_weights_roberta"):
        checkpoint = ties.with_alias(checkpoint, "lm_head.weight", _EMBEDDING)
    require_shapes(
        checkpoint, _encoder(config, is_norm_first) | (classifier.shapes if classifier else _head(config)), _MODEL
    )

    files = tokenizer.files_for(checkpoint, config, tokenizer.Rows(rows, rows), usual_task="masked_lm")
    kind = "xlm-roberta" if tokenizer.is_sentencepiece(checkpoint) else "roberta"
    if is_norm_first:
        kind = "xlm-roberta-xl"
    task = "ForSequenceClassification" if classifier else "ForMaskedLM"
    config.derive(model_type=kind, architectures=[_CLASSES[kind] + task])
    checkpoint = naming.renamed(checkpoint, lambda name: _new_name(name, is_norm_first))
    if classifier is None:
        checkpoint = tie_head(checkpoint, config, _NEW_EMBEDDING, _NEW_HEAD)
        if not config["tie_word_embeddings"]:  # transformers 5 then keeps the two names of the bias apart too
            checkpoint = ties.with_alias(checkpoint, "lm_head.decoder.bias", "lm_head.bias")
    token_types = {_TOKEN_TYPES: Zeros(checkpoint.weights[_NEW_EMBEDDING].dtype, (1, width))}
    checkpoint = with_new_tensors(checkpoint, token_types, "zeros, since fairseq has no types of tokens")
    return translated(checkpoint, config, files, _CONFIG_KEYS)


def _is_norm_first(checkpoint: Checkpoint, settings: Settings) -> bool:
    """Whether the norms come before each block, by the tensors.

    In older settings, encoder_normalize_before only means that the embedding has a norm.
    """
    has_last_norm = "encoder.layer_norm.weight" in checkpoint.weights
    has_first_norm = "encoder.layernorm_embedding.weight" in checkpoint.weights
    if has_last_norm == has_first_norm:
        raise unsupported(
            "encoder_normalize_before", f"{has_last_norm} and layernorm_embedding={has_first_norm}", "transformers"
        )
    if settings.get("no_scale_embedding") is False:
        raise unsupported("no_scale_embedding", False, "transformers' RoBERTa")
    return has_last_norm


def _derive(config: Config, checkpoint: Checkpoint, settings: Settings) -> None:
    config.require("num_attention_heads", settings.get("encoder_attention_heads"), "encoder_attention_heads")
    fairseq.derive_activation(config, settings, "hidden_act", usual="gelu")
    config.derive(
        vocab_size=rows_of(checkpoint, _EMBEDDING),
        hidden_size=settings.get("encoder_embed_dim", rows_of(checkpoint, _EMBEDDING, 1)),
        intermediate_size=fairseq.hidden_size(checkpoint, settings, "encoder"),
        num_hidden_layers=fairseq.layer_count(checkpoint, settings, "encoder"),
        max_position_embeddings=rows_of(checkpoint, _POSITIONS),  # here the two rows before the first position count
        layer_norm_eps=1e-5,
        type_vocab_size=1,
        bos_token_id=0,
        pad_token_id=1,
        eos_token_id=2,
    )
    for key, saved_as in (("hidden_dropout_prob", "dropout"), ("attention_probs_dropout_prob", "attention_dropout")):
        if type(settings.get(saved_as)) in (int, float):
            config.derive(**{key: settings[saved_as]})
    config.require_whole_heads("hidden_size", "num_attention_heads")


def _encoder(config: Config, is_norm_first: bool) -> Shapes:
    width = config.size("hidden_size")
    layer = fairseq.attention_with_norm("self_attn", width) | layer_norm("final_layer_norm", width)
    layer |= fairseq.feed_forward(width, config.size("intermediate_size"))
    shapes: Shapes = {
        _EMBEDDING: (config.size("vocab_size"), width),
        _POSITIONS: (config.size("max_position_embeddings"), width),
    }
    shapes |= layer_norm("encoder.layer_norm" if is_norm_first else "encoder.layernorm_embedding", width)
    for number in range(config.size("num_hidden_layers", MOST_LAYERS)):
        shapes |= within(f"encoder.layers.{number}", layer)
    return shapes


def _head(config: Config) -> Shapes:
    width = config.size("hidden_size")
    inner = linear("dense", width, width) | layer_norm("layer_norm", width)
    return within("lm_head", inner) | linear("lm_head", config.size("vocab_size"), width)


def _new_name(name: str, is_norm_first: bool) -> str:
    if match := _LAYER.fullmatch(name):
        modules = _IN_A_LAYER | (_NORMS_FIRST if is_norm_first else _NORMS_AFTER)
        return f"roberta.encoder.layer.{match[1]}.{modules[match[2]]}.{match[3]}"
    return naming.new_name(name, _OUTER)


def _recognise(shapes: Iterable[str]) -> bool:
    return any(name.startswith(("encoder.sentence_encoder.", "decoder.sentence_encoder.")) for name in shapes)


FAMILY = replace(
    opt.FAMILY,
    name="roberta",
    recognise=_recognise,
    fits=lambda checkpoint, given: True,
    to_transformers=_to_transformers,
    trained_by="fairseq",
)
