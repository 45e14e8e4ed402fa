"""The text model of Llama 4, with its experts. Every part holds a slice of every expert."""

import math
from dataclasses import replace
from typing import Any

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import MissingError
from compat.checkpoint.layouts.splits import REPLICATED, Rule, Split
from compat.checkpoint.models.config import MOST_LAYERS, Config, Entries, GivenConfig, unsupported
from compat.checkpoint.models.config_files import PARAMS
from compat.checkpoint.models.export import Export, Shapes, require_shapes, rows_of, tie_head, translated, within
from compat.checkpoint.models.family import Family, parts_of_square, shape_of
from compat.checkpoint.models.llama import names, params, tokenizer, translation
from compat.checkpoint.models.split_rules import Shapes as PartShapes
from compat.checkpoint.models.split_rules import SplitRules
from compat.checkpoint.tensors.lazy import LazyTensor, Span, Transposed, concatenate, narrow
from compat.checkpoint.transforms import naming

_MODEL = "a Llama 4"
_EXPERTS_IN, _EXPERTS_GATED = "feed_forward.experts.moe_w_in_eD_F", "feed_forward.experts.moe_w_swiglu_eD_F"
_EXPERTS_OUT, _ROUTER = "feed_forward.experts.moe_w_out_eF_D", "feed_forward.router_DE"


def _fused_attention(shapes: PartShapes) -> Rule | None:
    """The split of `wqkv`. Q has as many rows as `wo` has columns, and K and V share the rest."""
    fused, out = shape_of(shapes, "attention.wqkv.weight"), shape_of(shapes, "attention.wo.weight")
    if fused is None or out is None or len(out) != 2 or not 0 < 2 * out[1] < 2 * fused[0]:
        return None
    return Split(0, (2 * out[1], fused[0] - out[1], fused[0] - out[1]))


def _experts_output(shapes: PartShapes) -> Rule | None:
    """The split of the experts' output, whose rows are one block for each expert."""
    router = shape_of(shapes, _ROUTER)
    return Split(0, router[1]) if router and len(router) == 2 and router[1] else None


_RULES: dict[str, Any] = {
    "tok_embeddings.weight": Split(0),
    "output.weight": Split(0),
    "*.attention.wqkv.weight": _fused_attention,
    "*.attention.wo.weight": Split(1),
    "*.moe_w_*_eD_F": Split(1),
    "*.moe_w_out_eF_D": _experts_output,
    "*.w_*_FD.weight": Split(0),
    "*.w_out_shared_DF.weight": Split(1),
    "*.mlp.fc1_weight": Split(0, blocks=2),
    "*.mlp.fc2_weight": Split(1),
    "layers.*norm[._]weight": REPLICATED,
    "norm.weight": REPLICATED,
    "*.router_DE": REPLICATED,
    "*rope.freqs": REPLICATED,
    # The vision encoder, as Meta's own resharding has it.
    "vision_*.attn.w[qkv].*": Split(0),
    "vision_*.mlp.c_fc.*": Split(0),
    "vision_*.conv1._linear.weight": Split(0),
    "vision_projection.weight": Split(0),
    "vision_*.attn.wo.weight": Split(1),
    "vision_*.mlp.c_proj.weight": Split(1),
    "vision_*": REPLICATED,
}

# A layer's tensors that only get another name.
_RENAMED = {
    "attention.wo.weight": "self_attn.o_proj.weight",
    "attention.wqkv.layer_norm_weight": "input_layernorm.weight",
    "feed_forward.norm.weight": "post_attention_layernorm.weight",
    "feed_forward.mlp.layer_norm_weight": "post_attention_layernorm.weight",
    "feed_forward.w_in_shared_FD.weight": "feed_forward.shared_expert.gate_proj.weight",
    "feed_forward.w_swiglu_FD.weight": "feed_forward.shared_expert.up_proj.weight",
    "feed_forward.w_out_shared_DF.weight": "feed_forward.shared_expert.down_proj.weight",
    "feed_forward.mlp.fc2_weight": "feed_forward.down_proj.weight",
}
_KNOWN = {
    *params.KNOWN,
    *("ffn_exp", "attention_chunk_size", "rope_high_freq_factor", "nope_layer_interval", "use_qk_norm"),
    *("attn_temperature_tuning", "floor_scale", "attn_scale", "moe_args", "vision_args"),
}
_CONFIG_KEYS = (
    *("moe_layers", "layer_types", "no_rope_layer_interval"),
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
)


def _reserved(kind: str, first: int, last: int) -> list[str]:
    return [f"{kind}reserved_special_token_{number}" for number in range(first, last + 1)]


_SPECIAL = [
    *("begin_of_text", "end_of_text", "fim_prefix", "fim_middle", "fim_suffix"),
    *("header_start", "header_end", "eom", "eot", "step", *_reserved("text_post_train_", 0, 5)),
    *("python_start", "python_end", "finetune_right_pad", *_reserved("text_post_train_", 8, 68)),
    *("image_start", "image_end", *_reserved("vision_", 0, 1), "tile_x_separator", "tile_y_separator"),
    *(*_reserved("vision_", 2, 5), "image", *_reserved("vision_", 6, 6), "patch", *_reserved("vision_", 7, 1047)),
    *(*_reserved("reasoning_", 0, 7), "reasoning_thinking_start", "reasoning_thinking_end", *_reserved("", 0, 903)),
]
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TIKTOKEN = tokenizer.Tiktoken(_WORDS, [f"<|{name}|>" for name in _SPECIAL], stops=(1, 7, 8))


def _to_transformers(checkpoint: Checkpoint, given: GivenConfig) -> Export:
    saved, config = params.params_and_config(checkpoint, given, _KNOWN)
    if saved is None:
        raise MissingError(f"has no {PARAMS}, which says how its layers attend", advice=params.ask_for_params())
    params.refuse_unknown(config, saved, _KNOWN, "Llama 4")
    vision = {name for name in checkpoint.weights if name.startswith("vision_")}
    checkpoint = naming.without(checkpoint, vision, "only the text model is converted")
    unused = {*checkpoint.module_state, *(name for name in checkpoint.weights if name.endswith("rope.freqs"))}
    checkpoint = naming.without(checkpoint, unused, "Meta's code drops it too")
    _derive_sizes(config, checkpoint, saved)
    _derive_attention(config, saved)
    require_shapes(checkpoint, _shapes(config), _MODEL)
    weights = _translated_weights(checkpoint, config)
    checkpoint = tie_head(replace(checkpoint, weights=weights, ties={}, module_versions={}), config, names.EMBEDDING)
    files = tokenizer.for_transformers(checkpoint, config, TIKTOKEN)
    return translated(checkpoint, config, files, [*translation.CONFIG_KEYS, *_CONFIG_KEYS, *_KNOWN, *saved])


def _translated_weights(checkpoint: Checkpoint, config: Config) -> dict[str, LazyTensor]:
    weights = {}
    for name, tensor in checkpoint.weights.items():
        if not name.startswith("layers."):
            weights[names.to_transformers(name)] = tensor
    for number in range(config["num_hidden_layers"]):
        prefix = f"layers.{number}."
        layer = {
            name.removeprefix(prefix): tensor for name, tensor in checkpoint.weights.items() if name.startswith(prefix)
        }
        for name, tensor in _translated_layer(layer, config).items():
            weights[f"model.{prefix}{name}"] = tensor
    return weights


def _derive_sizes(config: Config, checkpoint: Checkpoint, saved: Entries) -> None:
    experts, shapes = saved.get("moe_args"), checkpoint.shapes
    if not isinstance(experts, dict):
        raise unsupported("moe_args", experts, "this conversion")
    expert_width = (shape_of(shapes, "w_in_shared_FD.weight") or [None])[0]
    vocabulary = saved.get("vocab_size", -1)
    dense_width = (shape_of(shapes, "mlp.fc2_weight") or [expert_width])[-1]
    config.derive(
        model_type="llama4_text",
        architectures=["Llama4ForCausalLM"],
        hidden_act="silu",
        hidden_size=saved.get("dim"),
        num_hidden_layers=saved.get("n_layers"),
        num_attention_heads=saved.get("n_heads"),
        num_key_value_heads=saved.get("n_kv_heads") or saved.get("n_heads"),
        vocab_size=rows_of(checkpoint, "tok_embeddings.weight") if vocabulary == -1 else vocabulary,
        rms_norm_eps=saved.get("norm_eps", 1e-5),
        intermediate_size=expert_width,
        intermediate_size_mlp=dense_width,
        num_local_experts=experts.get("num_experts"),
        num_experts_per_tok=experts.get("top_k", 1),
        interleave_moe_layer_step=experts.get("interleave_moe_layer_step", 1),
        attention_bias=False,
    )
    config.derive(head_dim=config.size("hidden_size") // config.size("num_attention_heads"))


def _derive_attention(config: Config, saved: Entries) -> None:
    """Set how the layers attend. Every entry is written, since transformers has other defaults than Meta's code."""
    scaling = None
    if params.switch(saved, "use_scaled_rope"):
        factors = {
            "factor": saved.get("rope_scaling_factor") or 16,
            "high_freq_factor": saved.get("rope_high_freq_factor") or 1,
        }
        scaling = params.SCALING | {key: float(value) for key, value in factors.items()}
    interval, floor = saved.get("nope_layer_interval") or math.inf, saved.get("floor_scale", 8192)
    for key, value in (("nope_layer_interval", interval), ("floor_scale", floor)):
        if not isinstance(value, int | float) or (value != math.inf and value != int(value)):
            raise unsupported(key, value, "transformers")
    layers = config.size("num_hidden_layers", MOST_LAYERS)
    config.assume("max_position_embeddings", 262144, "as in the base models of Llama 4")
    config.derive(
        rope_theta=saved.get("rope_theta", 500000.0),
        rope_scaling=scaling,
        no_rope_layers=[int(layer % interval != 0) for layer in range(1, layers + 1)],  # despite its name, 1 has rope
        use_qk_norm=params.switch(saved, "use_qk_norm"),
        attn_temperature_tuning=params.switch(saved, "attn_temperature_tuning"),
        # transformers needs a size, and one chunk for all positions is no chunking.
        attention_chunk_size=saved.get("attention_chunk_size") or config["max_position_embeddings"],
        floor_scale=int(floor),
        attn_scale=saved.get("attn_scale", 0.1),
    )


def _attention_rows(config: Config) -> list[int]:
    """The numbers of rows of Q, K and V."""
    heads, shared = config.size("num_attention_heads"), config.size("num_key_value_heads")
    return [count * config.size("head_dim") for count in (heads, shared, shared)]


def _shapes(config: Config) -> Shapes:
    """The tensors of the whole model, under Meta's names."""
    keys = ("hidden_size", "vocab_size", "num_local_experts", "intermediate_size", "intermediate_size_mlp")
    width, vocabulary, experts, expert_width, dense_width = map(config.size, keys)
    attention: Shapes = {
        "attention.wqkv.weight": (sum(_attention_rows(config)), width),
        "attention.wqkv.layer_norm_weight": (width,),
        "attention.wo.weight": (width, _attention_rows(config)[0]),
    }
    sparse: Shapes = {
        "feed_forward.norm.weight": (width,),
        _ROUTER: (width, experts),
        **dict.fromkeys((_EXPERTS_IN, _EXPERTS_GATED), (experts * width, expert_width)),
        _EXPERTS_OUT: (experts * expert_width, width),
        **dict.fromkeys(
            ("feed_forward.w_in_shared_FD.weight", "feed_forward.w_swiglu_FD.weight"), (expert_width, width)
        ),
        "feed_forward.w_out_shared_DF.weight": (width, expert_width),
    }
    dense: Shapes = {
        "layer_norm_weight": (width,),
        "fc1_weight": (2 * dense_width, width),
        "fc2_weight": (width, dense_width),
    }
    shapes: Shapes = {
        "tok_embeddings.weight": (vocabulary, width),
        "norm.weight": (width,),
        "output.weight": (vocabulary, width),
    }
    for number in range(config.size("num_hidden_layers", MOST_LAYERS)):
        is_sparse = (number + 1) % config.size("interleave_moe_layer_step") == 0
        shapes |= within(f"layers.{number}", attention | (sparse if is_sparse else within("feed_forward.mlp", dense)))
    return shapes


def _translated_layer(layer: dict[str, LazyTensor], config: Config) -> dict[str, LazyTensor]:
    """One layer's tensors as transformers has them. Unlike the earlier Llamas, Q and K keep the order of their rows."""
    tensors = {new: layer[old] for old, new in _RENAMED.items() if old in layer}
    tensors |= _cut(
        layer["attention.wqkv.weight"], [f"self_attn.{kind}_proj" for kind in "qkv"], _attention_rows(config)
    )
    if _ROUTER not in layer:
        modules = ["feed_forward.gate_proj", "feed_forward.up_proj"]
        return tensors | _cut(layer["feed_forward.mlp.fc1_weight"], modules, [config["intermediate_size_mlp"]] * 2)
    experts, width, hidden = config["num_local_experts"], config["hidden_size"], config["intermediate_size"]
    both = concatenate([layer[_EXPERTS_IN], layer[_EXPERTS_GATED]], 1)
    return tensors | {
        "feed_forward.router.weight": Transposed(layer[_ROUTER]),
        "feed_forward.experts.gate_up_proj": Span(both, (experts, width, 2 * hidden)),
        "feed_forward.experts.down_proj": Span(layer[_EXPERTS_OUT], (experts, hidden, width)),
    }


def _cut(fused: LazyTensor, modules: list[str], rows: list[int]) -> dict[str, LazyTensor]:
    """The weights of the modules that a fused matrix holds, each with so many rows."""
    weights, start = {}, 0
    for module, count in zip(modules, rows, strict=True):
        weights[f"{module}.weight"] = narrow(fused, 0, range(start, start + count))
        start += count
    return weights


FAMILY = Family(
    name="llama4",
    recognise=lambda shapes: bool(shape_of(shapes, "attention.wqkv.weight") and shape_of(shapes, _ROUTER)),
    part_count=lambda shapes: parts_of_square(shape_of(shapes, "attention.wo.weight")),
    split_rules=SplitRules("llama4", _RULES),
    to_transformers=_to_transformers,
    head_counts=translation.head_counts,
    trained_by="Meta",
)
