"""The keys that a config may have. transformers takes any other in silence, so a misspelt one is refused here."""

import difflib
from collections.abc import Collection

from compat.checkpoint.errors import MismatchError
from compat.checkpoint.models.config import Entries, GivenConfig
from compat.checkpoint.options import option

OF_EVERY_MODEL = {
    *("architectures", "model_type", "transformers_version", "_name_or_path", "auto_map", "quantization_config"),
    *("dtype", "torch_dtype", "attn_implementation", "use_cache", "return_dict", "chunk_size_feed_forward"),
    *("output_hidden_states", "output_attentions", "is_encoder_decoder", "is_decoder", "add_cross_attention"),
    *("tie_word_embeddings", "id2label", "label2id", "num_labels", "problem_type", "task_specific_params"),
    *("tokenizer_class", "finetuning_task", "prefix", "initializer_range", "init_std", "gradient_checkpointing"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "sep_token_id", "decoder_start_token_id"),
    # The settings of `generate`, which older configs hold.
    *("forced_bos_token_id", "forced_eos_token_id", "max_length", "min_length", "do_sample", "early_stopping"),
    *("num_beams", "temperature", "top_k", "top_p", "repetition_penalty", "length_penalty", "no_repeat_ngram_size"),
}
OF_ROTARY_MODELS = {"rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"}
_COUNTS = ("max_position_embeddings", "sliding_window", "attention_chunk_size")  # which people write as 1e5
_IN_ROPE_SCALING = {
    *("rope_type", "type", "factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    *("short_factor", "long_factor"),
}


def require_known(given: GivenConfig, known: Collection[str], owner: str) -> None:
    """Refuse a key that the user typed, unless it is among the `known` ones of `owner`, such as "a Llama"."""
    for key in sorted(given.typed):
        name, _, inner = key.partition(".")
        names = known
        if inner and name in known and name in ("rope_scaling", "rope_parameters"):
            name, names = inner, _IN_ROPE_SCALING | OF_ROTARY_MODELS
        if name not in names:
            similar = "".join(f"Spell it {word}. " for word in difflib.get_close_matches(name, names, 1, 0.75))
            advice = f"{similar}To write such an entry all the same, put it into a JSON file for {option('config')}."
            raise MismatchError(f"has no setting {key} as {owner}, so that entry would be ignored", advice=advice)


def require_same_kinds(given: GivenConfig, usual: Entries) -> None:
    """Refuse a typed value of another kind than the usual one. transformers 5 would not open such a config."""
    for key in sorted(given.typed & given.keys() & usual.keys()):
        value = given[key]
        if isinstance(value, str) and isinstance(usual[key], int | float):
            shown = f"the text {value[:40]!r}"
        elif (type(usual[key]) is bool and type(value) in (int, float)) or (key in _COUNTS and type(value) is float):
            shown = f"the number {value}"
        else:
            continue
        example = 4096 if usual[key] is None else usual[key]
        advice = f"Pass a value like {option('config', {key: example})}."
        raise MismatchError(f"cannot have {shown} as its {key}", advice=advice)
