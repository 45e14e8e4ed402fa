"""What fairseq's and metaseq's settings say about a transformer, for the families that come from those."""

import re
from collections.abc import Iterable
from typing import Any

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.models.config import Config, unsupported
from compat.checkpoint.models.export import Shapes, layer_norm, linear, misfit, rows_of
from compat.checkpoint.transforms import cutting, naming

Settings = dict[Any, Any]

_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_accurate": "gelu_new", "gelu_fast": "gelu_new", "tanh": "tanh"}
_ACTIVATIONS |= {"relu_squared": "relu2", "swish": "silu", "linear": "linear"}
# Each changes the logits, and no model of transformers has it.
_WITHOUT_COUNTERPART = (
    *("alibi", "scale_attn", "scale_heads", "scale_fc", "scale_resids", "use_stable_embedding", "base_layers"),
    *("adaptive_input", "adaptive_softmax_cutoff", "character_embeddings", "decoder_learned_sinusoidal"),
    *("no_token_positional_embeddings", "cross_self_attention", "no_cross_attention", "quant_noise_scalar"),
    *("moe_cmr", "moe_fom", "moe_top1_expert"),
)
_BOOKKEEPING = re.compile(r".*\.(version|_float_tensor|embed_positions\.weights)")
_OLD_NAMES = {
    r"(.*\.layers\.[0-9]+)\.layer_norms\.0\.": r"\1.self_attn_layer_norm.",
    r"(decoder\.layers\.[0-9]+)\.layer_norms\.1\.": r"\1.encoder_attn_layer_norm.",
    r"(.*\.layers\.[0-9]+)\.layer_norms\.[12]\.": r"\1.final_layer_norm.",
    r"decoder\.embed_out$": "decoder.output_projection.weight",
    r"(.*_attn)\.in_proj_(weight|bias)$": r"\1.in_proj.\2",
}
# fairseq 0.12.2 saves these, and never reads them.
_UNUSED_COPIES = re.compile(r"encoder\.(sentence_encoder\.)?layers\.[0-9]+\.(in_proj|out_proj|fc1|fc2)_(weight|bias)")


def settings_of(checkpoint: Checkpoint) -> Settings:
    """The model's settings over the task's, under flat names. An earlier output of ours has them in `extra`."""
    cfg = _dict_at(checkpoint.extra, "cfg")
    model = checkpoint.origin.settings or _dict_at(cfg, "model") or _dict_at(checkpoint.extra, "args")
    nested = {}
    for group in ("encoder", "decoder", "quant_noise"):
        for key, value in _dict_at(model, group).items():
            nested[f"{group}_{key}"] = value
    stated = {key: value for key, value in {**model, **nested}.items() if value is not None}
    return {**_dict_at(cfg, "task"), **stated} if model else {}


def section_of(checkpoint: Checkpoint, name: str) -> Settings:
    """The settings of the task, the BPE or the tokenizer, with its kind under "_name". Old files have all in `args`."""
    args = _dict_at(checkpoint.extra, "args")
    section = _dict_at(_dict_at(checkpoint.extra, "cfg"), name) or (args if args.get(name) else {})
    return {**section, "_name": section.get(name) or section.get("_name")} if section else {}


def _dict_at(holder: Settings, key: str) -> Settings:
    return holder[key] if isinstance(holder.get(key), dict) else {}


def head_counts(checkpoint: Checkpoint) -> list[int]:
    settings = settings_of(checkpoint)
    sides = {name.partition(".")[0] for name in checkpoint.weights}
    return [count for side in sides if type(count := settings.get(f"{side}_attention_heads")) is int]


def has_fairseqs_names(checkpoint: Checkpoint) -> bool:
    """Whether fairseq saved this model. Some models of transformers have nearly the same names."""
    signs = ("decoder.version", "decoder.output_projection.weight", "decoder.layers.0.self_attn.qkv_proj.weight")
    return bool(settings_of(checkpoint)) or any(name in checkpoint.weights for name in signs)


def refuse_settings(settings: Settings, others: Iterable[str] = ()) -> None:
    """Refuse any setting that is on and that transformers lacks. `others` are those of one family."""
    for key in (*_WITHOUT_COUNTERPART, *others):
        if settings.get(key):
            raise unsupported(key, settings[key], "transformers")


def require_stated_modules(checkpoint: Checkpoint, settings: Settings) -> None:
    """Refuse a model that has other modules than its settings state. It would pass for one of another family."""
    sides = {name.partition(".")[0] for name in checkpoint.weights}
    for side in sorted(sides & {"encoder", "decoder"}):
        modules = {f"{side}_learned_pos": "embed_positions", "layernorm_embedding": "layernorm_embedding"}
        for key, module in modules.items():
            name = f"{side}.{module}.weight"
            if key in settings and bool(settings[key]) != (name in checkpoint.weights):
                verb = "lacks" if settings[key] else "has"
                raise misfit("a model", [f"it {verb} {name}, and its settings have {key}={settings[key]}"])


def without_bookkeeping(checkpoint: Checkpoint) -> Checkpoint:
    unused = {name for name in checkpoint.weights if _BOOKKEEPING.fullmatch(name) or _UNUSED_COPIES.fullmatch(name)}
    return naming.without(checkpoint, unused, "fairseq's bookkeeping, which is no part of the model")


def in_todays_form(checkpoint: Checkpoint) -> Checkpoint:
    """The model's own tensors, under the names of fairseq 0.12, with attention's projections apart."""
    checkpoint = naming.renamed(without_bookkeeping(checkpoint), lambda name: naming.new_name(name, _OLD_NAMES))
    checkpoint = cutting.unfuse(checkpoint, "in_proj", ("q_proj", "k_proj", "v_proj"))
    return cutting.unfuse(checkpoint, "qkv_proj", ("k_proj", "v_proj", "q_proj"))


def derive_activation(
    config: Config, settings: Settings, key: str = "activation_function", usual: str = "relu"
) -> None:
    """Set the activation under transformers' name for it. `usual` is the default of fairseq's architecture."""
    name = settings.get("activation_fn", usual if settings else None)
    if name is not None and str(name) not in _ACTIVATIONS and not config.is_given(key):
        raise unsupported("activation_fn", name, "transformers")
    config.require(key, _ACTIVATIONS.get(str(name)), "activation_fn")


def hidden_size(checkpoint: Checkpoint, settings: Settings, side: str) -> Any:
    """The width of one side's feed-forward layers: the stated one, or else the rows of `fc1`."""
    names = (name for name in checkpoint.weights if name.startswith(f"{side}.") and name.endswith("fc1.weight"))
    return settings.get(f"{side}_ffn_embed_dim", rows_of(checkpoint, next(names, "")))


def is_norm_first(checkpoint: Checkpoint, side: str) -> bool:
    """Whether the encoder or the decoder normalises before each block. Only such a stack has a last norm."""
    return bool(
        settings_of(checkpoint).get(f"{side}_normalize_before", f"{side}.layer_norm.weight" in checkpoint.weights)
    )


def derive_positions(config: Config, stated: Iterable[object], published: int) -> None:
    """Set the context to the longest of the stated lengths, or else assume the published one."""
    if lengths := [length for length in stated if type(length) is int]:
        config.derive(max_position_embeddings=max(lengths))
    else:
        config.assume("max_position_embeddings", published, "as in the published models")


def derive_dropout(config: Config, settings: Settings, *keys: str) -> None:
    config.derive(**{key: settings[key] for key in keys if type(settings.get(key)) in (int, float)})


def layer_count(checkpoint: Checkpoint, settings: Settings, side: str) -> Any:
    """The stated number of one side's layers, or else the number that it has."""
    numbers = {name.split(".")[2] for name in checkpoint.weights if name.startswith(f"{side}.layers.")}
    return settings.get(f"{side}_layers", len(numbers))


def attention(name: str, width: int, has_bias: bool = True) -> Shapes:
    """The shapes of one attention module, with its projections apart."""
    shapes: Shapes = {}
    for projection in ("k_proj", "v_proj", "q_proj", "out_proj"):
        shapes |= linear(f"{name}.{projection}", width, width, has_bias)
    return shapes


def attention_with_norm(name: str, width: int) -> Shapes:
    return attention(name, width) | layer_norm(f"{name}_layer_norm", width)


def feed_forward(width: int, hidden: int, has_bias: bool = True) -> Shapes:
    return linear("fc1", hidden, width, has_bias) | linear("fc2", width, hidden, has_bias)
