"""The modules of the common architectures of transformers, by `model_type`."""

from dataclasses import dataclass, replace
from typing import NamedTuple


class Stack(NamedTuple):
    path: str  # before a layer's number
    depth: str  # the config's key for the number of layers
    modules: str  # of each layer


@dataclass(frozen=True, kw_only=True)
class Outline:
    """Modules are separated by spaces, and are named from the base model on. Each has a weight."""

    prefix: str  # of the base model within one that has a head
    embeddings: str  # the names of the token embedding, its owner first
    outer: str = ""
    stacks: tuple[Stack, ...]
    optional: str = ""  # a regular expression for the modules that only some settings or heads bring
    head: str = "lm_head"  # the output projection, which may be tied to the embedding
    is_tied: bool = True  # where the config does not say


def _within(path: str, modules: str) -> str:
    return " ".join(f"{path}.{module}" for module in modules.split())


_PROJECTIONS = "q_proj k_proj v_proj out_proj"
_SELF_ATTENTION = f"{_within('self_attn', _PROJECTIONS)} self_attn_layer_norm fc1 fc2 final_layer_norm"
_BOTH_ATTENTIONS = f"{_SELF_ATTENTION} {_within('encoder_attn', _PROJECTIONS)} encoder_attn_layer_norm"
_NEOX_LAYER = "input_layernorm post_attention_layernorm mlp.dense_h_to_4h mlp.dense_4h_to_h"
_LLAMA_LAYER = "input_layernorm post_attention_layernorm mlp.gate_proj mlp.up_proj mlp.down_proj "
_LLAMA_LAYER += _within("self_attn", "q_proj k_proj v_proj o_proj")
_BERT_LAYER = "intermediate.dense output.dense output.LayerNorm "
_BERT_LAYER += _within("attention", "self.query self.key self.value output.dense output.LayerNorm")
_T5_ENCODER = _within("layer.0", f"layer_norm {_within('SelfAttention', 'q k v o')}") + " layer.1.layer_norm"
_T5_DECODER = f"{_T5_ENCODER} {_within('layer.1.EncDecAttention', 'q k v o')} layer.2.layer_norm"

_GPT2 = Outline(
    prefix="transformer.",
    embeddings="wte",
    outer="wpe ln_f",
    stacks=(Stack("h", "n_layer", "ln_1 ln_2 attn.c_attn attn.c_proj mlp.c_fc mlp.c_proj"),),
    optional=r"h\.\d+\.(crossattention\.\w+|ln_cross_attn)",
)
_LLAMA = Outline(
    prefix="model.",
    embeddings="embed_tokens",
    outer="norm",
    stacks=(Stack("layers", "num_hidden_layers", _LLAMA_LAYER),),
    is_tied=False,
)
_BERT = Outline(
    prefix="bert.",
    embeddings="embeddings.word_embeddings",
    outer=_within("embeddings", "position_embeddings token_type_embeddings LayerNorm"),
    stacks=(Stack("encoder.layer", "num_hidden_layers", _BERT_LAYER),),
    optional=r"pooler\.dense|encoder\.layer\.\d+\.(crossattention\..+|attention\.self\.distance_embedding)",
    head="cls.predictions.decoder",
)
_T5 = Outline(
    prefix="transformer.",
    embeddings="shared encoder.embed_tokens decoder.embed_tokens",
    outer="encoder.final_layer_norm decoder.final_layer_norm "
    + " ".join(f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias" for side in ("encoder", "decoder")),
    stacks=(
        Stack("encoder.block", "num_layers", f"{_T5_ENCODER} layer.1.DenseReluDense.wo"),
        Stack("decoder.block", "num_decoder_layers", f"{_T5_DECODER} layer.2.DenseReluDense.wo"),
    ),
    optional=r".+\.(DenseReluDense\.wi(_0|_1)?|relative_attention_bias)",
)
_M2M_100 = Outline(
    prefix="model.",
    embeddings="shared encoder.embed_tokens decoder.embed_tokens",
    outer="encoder.layer_norm decoder.layer_norm",
    stacks=(
        Stack("encoder.layers", "encoder_layers", _SELF_ATTENTION),
        Stack("decoder.layers", "decoder_layers", _BOTH_ATTENTIONS),
    ),
)
_BART_OUTER = " ".join(_within(side, "embed_positions layernorm_embedding") for side in ("encoder", "decoder"))

OUTLINES = {
    "gpt2": _GPT2,
    "gpt_bigcode": _GPT2,
    "gptj": replace(
        _GPT2,
        outer="ln_f",
        stacks=(Stack("h", "n_layer", f"ln_1 mlp.fc_in mlp.fc_out {_within('attn', _PROJECTIONS)}"),),
        is_tied=False,
    ),
    "gpt_neo": replace(
        _GPT2,
        stacks=(Stack("h", "num_layers", f"ln_1 ln_2 mlp.c_fc mlp.c_proj {_within('attn.attention', _PROJECTIONS)}"),),
    ),
    "gpt_neox": Outline(
        prefix="gpt_neox.",
        embeddings="embed_in",
        outer="final_layer_norm",
        stacks=(Stack("layers", "num_hidden_layers", f"{_NEOX_LAYER} attention.query_key_value attention.dense"),),
        head="embed_out",
        is_tied=False,
    ),
    "bloom": Outline(
        prefix="transformer.",
        embeddings="word_embeddings",
        outer="word_embeddings_layernorm ln_f",
        stacks=(Stack("h", "n_layer", f"{_NEOX_LAYER} self_attention.query_key_value self_attention.dense"),),
    ),
    "opt": Outline(
        prefix="model.",
        embeddings="decoder.embed_tokens",
        outer="decoder.embed_positions",
        stacks=(Stack("decoder.layers", "num_hidden_layers", f"{_within('self_attn', _PROJECTIONS)} fc1 fc2"),),
        optional=r"decoder\.(project_in|project_out|(layers\.\d+\.)?(final|self_attn)_layer_norm)",
    ),
    "xglm": replace(_LLAMA, outer="layer_norm", stacks=(Stack("layers", "num_layers", _SELF_ATTENTION),), is_tied=True),
    **dict.fromkeys(("llama", "mistral", "qwen2"), _LLAMA),
    "qwen3": replace(
        _LLAMA, stacks=(Stack("layers", "num_hidden_layers", f"{_LLAMA_LAYER} self_attn.q_norm self_attn.k_norm"),)
    ),
    "gemma": replace(_LLAMA, is_tied=True),
    "bert": _BERT,
    **dict.fromkeys(("roberta", "xlm-roberta"), replace(_BERT, prefix="roberta.", head="lm_head.decoder")),
    "t5": _T5,
    "mt5": replace(_T5, is_tied=False),
    "bart": replace(_M2M_100, outer=_BART_OUTER),
    "mbart": replace(_M2M_100, outer=f"{_BART_OUTER} {_M2M_100.outer}"),
    "m2m_100": _M2M_100,
}
