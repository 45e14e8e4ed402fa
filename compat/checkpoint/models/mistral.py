"""Mistral's `consolidated.safetensors`. It has Llama's names, so only its params.json tells the two apart."""

from dataclasses import replace

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.models import llama
from compat.checkpoint.models.config import GivenConfig, unsupported
from compat.checkpoint.models.export import Export
from compat.checkpoint.models.llama import params, translation

_KNOWN = {
    *("dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "hidden_dim", "vocab_size", "norm_eps", "rope_theta"),
    *("sliding_window", "max_position_embeddings", "max_seq_len", "max_batch_size", "model_type"),
}
_THETA, _POSITIONS = 1e6, 32768
_FIRST_RELEASE = {"dim": 4096, "n_layers": 32, "sliding_window": 4096}  # 7B v0.1, whose code had a theta of 10,000


def _fits(checkpoint: Checkpoint, given: GivenConfig) -> bool:
    stated = given if {"dim", "n_heads"} <= given.keys() else params.read_params(checkpoint) or {}
    return {"head_dim", "hidden_dim"} <= stated.keys()  # its code requires both, and Llama's has neither


def _to_transformers(checkpoint: Checkpoint, given: GivenConfig) -> Export:
    saved, config = params.params_and_config(checkpoint, given, _KNOWN - {"model_type"})
    stated = saved or {}
    for key in ("moe", "lora", "vision_encoder"):
        if stated.get(key):
            raise unsupported(key, stated[key], "this conversion")
    params.refuse_unknown(config, stated, _KNOWN, "Mistral")
    window = stated.get("sliding_window")
    if window is not None and type(window) is not int:
        raise unsupported("sliding_window", window, "transformers' Mistral")
    is_first = all(stated.get(key) == value for key, value in _FIRST_RELEASE.items())
    params.derive_architecture(config, checkpoint, stated, params.LLAMA_2_THETA if is_first else _THETA)
    if "rope_theta" not in stated:
        config.assume("rope_theta", config["rope_theta"], f"as in Mistral {'7B v0.1' if is_first else 'from v0.2 on'}")
    config.derive(model_type="mistral", architectures=["MistralForCausalLM"], sliding_window=window)
    config.derive(attention_bias=False, mlp_bias=False, rope_scaling=None)
    if positions := stated.get("max_position_embeddings") or stated.get("max_seq_len"):
        config.derive(max_position_embeddings=positions)
    else:
        config.assume("max_position_embeddings", _POSITIONS, "as in Mistral 7B")
    return translation.finished(checkpoint, config, [*_KNOWN, *stated])


FAMILY = replace(llama.FAMILY, name="mistral", fits=_fits, to_transformers=_to_transformers, trained_by="Mistral")
