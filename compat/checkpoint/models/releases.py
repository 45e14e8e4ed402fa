"""transformers 5 writes some settings in a form that 4.57 ignores in silence. Both read the older form."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any

Entries = dict[str, Any]

_DEEPEST = 3
_BESIDE_THE_SCALING = ("rope_theta", "partial_rotary_factor")
_NEOX_KEYS = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
# By model_type: the keys for the theta of full attention and of sliding attention.
_TWO_THETAS = {
    **dict.fromkeys(("gemma3_text", "gemma3n_text"), ("rope_theta", "rope_local_base_freq")),
    **dict.fromkeys(("modernbert", "modernbert-decoder"), ("global_rope_theta", "local_rope_theta")),
    "olmo3": ("rope_theta", "rope_theta"),
}


def is_from_5(config: Entries) -> bool:
    """Whether transformers 5 or later wrote this config."""
    major = str(config.get("transformers_version")).partition(".")[0]
    return major.isdecimal() and major not in ("2", "3", "4")


def ties_every_t5(config: Entries) -> bool:
    """Whether a file with this config may lack the head of a T5 that 4.57 takes for untied."""
    return config.get("model_type") in ("t5", "mt5") and is_from_5(config)


def doubts_about_4(config: Entries, names: Collection[str]) -> Iterator[str]:
    """Why 4.57 may compute other logits from a model that 5 saved."""
    kind, rope = str(config.get("model_type")), config.get("rope_parameters")
    if rope and _older_rope(rope, kind) is None:
        yield "Its rope_parameters have no form that 4.57 reads."
    has_copies = any(name.endswith(("decoder.bias", "encoder.embed_tokens.weight")) for name in names)
    if is_from_5(config) and config.get("tie_word_embeddings") is False and has_copies and "t5" not in kind:
        yield "4.57 ties some of its tensors, whatever the config says."


def for_both(config: Entries, depth: int = 0) -> Entries:
    """The config in a form that both releases read, with those of its submodels."""
    saved, config = config, {}
    for key, value in saved.items():
        is_submodel = depth < _DEEPEST and _is_config(value)
        config[_older_key(key)] = for_both(value, depth + 1) if is_submodel else value
    kind = str(config.get("model_type"))
    if config.get("scale_decoder_outputs") is False or (kind == "mt5" and is_from_5(config)):
        config["tie_word_embeddings"] = False  # 4.57 scales the outputs of a tied T5, and 5 calls every T5 tied
    rope = _older_rope(config.get("rope_parameters"), kind)
    if rope is not None and not depth and config.get("model_type") in ("llama", None):
        del config["rope_parameters"]  # others keep it: some of those that only 5 has read nothing else
    return config | (rope or {})


def is_older_rope_key(key: str) -> bool:
    thetas = itertools.chain(*_TWO_THETAS.values())
    return key.partition(".")[0] in ("rope_scaling", *_BESIDE_THE_SCALING, *_NEOX_KEYS.values(), *thetas)


def _is_config(value: Any) -> bool:
    return isinstance(value, dict) and "model_type" in value


def _older_key(key: str) -> str:
    """The key under which 4.57 reads an entry such as `rope_parameters.factor`."""
    holder, _, inner = key.partition(".")
    if holder != "rope_parameters" or not inner:
        return key
    return inner if inner in _BESIDE_THE_SCALING else f"rope_scaling.{inner}"


def _older_rope(rope: Any, kind: str) -> Entries | None:
    """The entries that say what `rope_parameters` says. None if none are known."""
    if not isinstance(rope, dict):
        return None
    if kind in _TWO_THETAS:
        return _older_rope_of_two_attentions(rope, *_TWO_THETAS[kind])
    if "rope_theta" not in rope:
        return None
    keys = _NEOX_KEYS if kind.startswith("gpt_neox") else {}
    outer = {keys.get(key, key): rope[key] for key in _BESIDE_THE_SCALING if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in _BESIDE_THE_SCALING}
    is_plain = all(key in ("rope_type", "type") and value == "default" for key, value in scaling.items())
    return {**outer, "rope_scaling": None if is_plain else scaling}


def _older_rope_of_two_attentions(rope: Entries, full_key: str, sliding_key: str) -> Entries | None:
    """The same for a model whose full and sliding attention each have a theta. Only the full one can be scaled."""
    full, sliding = _older_rope(rope.get("full_attention"), ""), _older_rope(rope.get("sliding_attention"), "")
    if full is None or sliding is None or sliding["rope_scaling"]:
        return None
    if full_key == sliding_key and full["rope_theta"] != sliding["rope_theta"]:
        return None
    entries = {full_key: full["rope_theta"], sliding_key: sliding["rope_theta"]}
    if full["rope_scaling"]:
        entries["rope_scaling"] = full["rope_scaling"]
    return entries
