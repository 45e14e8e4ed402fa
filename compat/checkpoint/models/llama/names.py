"""Llama's tensors under Meta's names and under those of transformers. One table serves both directions."""

import re

from compat.checkpoint.errors import MismatchError
from compat.checkpoint.models.config import MOST_LAYERS, Config
from compat.checkpoint.models.export import HEAD, Shapes, linear, within

EMBEDDING, LAST_NORM = "model.embed_tokens.weight", "model.norm.weight"
_OUTER = {"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head"}
_IN_A_LAYER = {
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_OUTER_BACK = {new: old for old, new in _OUTER.items()}
_IN_A_LAYER_BACK = {new: old for old, new in _IN_A_LAYER.items()}
# These two take Meta's names.
is_rotated = re.compile(r"\.attention\.w[qk]\.").search
is_key_or_value = re.compile(r"\.attention\.w[kv]\.").search


def to_transformers(name: str) -> str:
    return _translated(name, _OUTER, _IN_A_LAYER, "layers.", "model.layers.")


def to_meta(name: str) -> str:
    return _translated(name, _OUTER_BACK, _IN_A_LAYER_BACK, "model.layers.", "layers.")


def _translated(name: str, outer: dict[str, str], inner: dict[str, str], layers: str, new_layers: str) -> str:
    """The name under the other tool's tables and prefix. One that no table knows stays as it is."""
    module, _, leaf = name.rpartition(".")
    number, _, rest = module.removeprefix(layers).partition(".")
    if module.startswith(layers) and rest in inner:
        return f"{new_layers}{number}.{inner[rest]}.{leaf}"
    return f"{outer[module]}.{leaf}" if module in outer else name


def shapes_of(config: Config) -> Shapes:
    """The tensors of an untied LlamaForCausalLM."""
    width, hidden, vocabulary = map(config.size, ("hidden_size", "intermediate_size", "vocab_size"))
    heads, shared, head_rows = map(config.size, ("num_attention_heads", "num_key_value_heads", "head_dim"))
    if heads % shared or head_rows % 2:
        cause = f"cannot have {heads} heads of size {head_rows}, with {shared} for keys and values"
        raise MismatchError(cause, advice="Check that the settings are this model's.")
    layer: Shapes = {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    for name, count in (("q", heads), ("k", shared), ("v", shared)):
        layer |= linear(f"self_attn.{name}_proj", count * head_rows, width, config["attention_bias"])
    layer |= linear("self_attn.o_proj", width, heads * head_rows, config["attention_bias"])
    for name, shape in (("gate", (hidden, width)), ("up", (hidden, width)), ("down", (width, hidden))):
        layer |= linear(f"mlp.{name}_proj", *shape, config["mlp_bias"])
    shapes: Shapes = {EMBEDDING: (vocabulary, width), LAST_NORM: (width,), HEAD: (vocabulary, width)}
    for number in range(config.size("num_hidden_layers", MOST_LAYERS)):
        shapes |= within(f"model.layers.{number}", layer)
    return shapes
