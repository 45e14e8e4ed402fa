"""Check the user's config against what a model's own files say.

A published folder in `--config` brings a whole config, which may be that of a relative. Its entries would win in
silence, and no shape would show it.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from compat.checkpoint.contents.checkpoint import Findings
from compat.checkpoint.errors import MismatchError, listing
from compat.checkpoint.models.config import Config, Entries, GivenConfig
from compat.checkpoint.options import option

# transformers takes these for one another, in the architectures that have them.
_HEADS = ("num_attention_heads", "attention_heads", "n_head", "num_heads", "encoder_attention_heads")
# Each changes the logits, and no shape. So do the keys that a family sets with `Config.require`.
_DECISIVE = (
    *(*_HEADS, "decoder_attention_heads"),
    *("rope_theta", "rope_scaling", "sliding_window", "use_qk_norm", "rms_norm_eps", "layer_norm_eps"),
    *("hidden_act", "activation_function", "scale_embedding", "do_layer_norm_before", "pad_token_id"),
    *("num_experts_per_tok", "moe_token_dropout", "attention_chunk_size", "no_rope_layers", "attn_temperature_tuning"),
    *("floor_scale", "attn_scale"),
)
# What saving changes in a config, or releases spell differently. `rope_parameters` repeats other entries.
_OF_SAVING = re.compile(
    r"(^|\.)(_.*|transformers_version|unsloth_version|(torch_)?dtype|use_cache|rope_parameters\b.*)$"
    r"|\.model_type$|^time_step_limit$"
)
# What fine-tuning changes. Here a model may differ from the published one that it started from.
_OF_FINE_TUNING = re.compile(
    r"(^|\.)(id2label|label2id|auto_map|task_specific_params|quantization_config)\b"
    r"|(^|\.)(architectures|(forced_)?(bos|eos|pad|unk)_token_id|vocab_size|tie_word_embeddings|problem_type"
    r"|finetuning_task|num_labels|max_length|gradient_checkpointing|initializer_range|pretraining_tp"
    r"|output_(attentions|hidden_states|past|router_logits|scores)|(?!moe_)\w*(dropout(_prob|_rate)?|pdrop|layerdrop)"
    r"|\w+_loss_(coef|reduction)|apply_spec_augment|mask_(time|feature)_\w+|\w*suppress_tokens|forced_decoder_ids)$"
)
# What a translated model has where its family derives nothing.
_USUAL = {"sliding_window": None, "is_decoder": False, "position_embedding_type": "absolute"}
# By the model_type that was derived: the types that run the same tensors alike, and how their classes' names start.
_ROBERTAS = {"roberta": "Roberta", "xlm-roberta": "XLMRoberta", "camembert": "Camembert"}
_ALIKE = {"roberta": _ROBERTAS, "xlm-roberta": _ROBERTAS, "llama": {"llama": "Llama", "mistral": "Mistral"}}


def settle(config: Config) -> None:
    """Give the config the class that has the tensors, and refuse the user's entries that the files contradict."""
    _settle_class(config)
    _require_shapes_of_the_tensors(config)
    stated = {key: value for key, value in (_USUAL | config.derived).items() if key not in config.assumed}
    _require_no_contradiction(config, stated, [*_DECISIVE, *_USUAL, *sorted(config.required)])


def require_like_its_own(config: Config, of_source: Entries) -> None:
    """For a model of transformers that has a config, and is given a whole one too.

    Any architecture may come, so every entry that both state has to agree, unless fine-tuning or saving changes it.
    """
    stated, given = _flattened(of_source), _flattened(config.entries)
    for key, value in stated.items():
        if key not in given or key in config.typed or key.partition(".")[0] not in config.incidental:
            continue
        values = (value, given[key])
        is_left_to_default = None in values and (key not in _DECISIVE or not any(values))  # as one release writes it
        if given[key] != value and not is_left_to_default and not _may_differ(key):
            raise _contradiction(key, of_source.get(key, value), given[key])


def own_before_given(of_source: Entries, given: GivenConfig, findings: Findings) -> Entries:
    """The source's own config, with those entries of a given whole one that it lacks.

    The source's has the labels, the class and the special tokens that were trained. transformers leaves those out
    where they have their defaults, so a config that it saved takes none of them from the other.
    """
    whole = {key: value for key, value in given.items() if key in given.incidental}
    is_complete = "transformers_version" in of_source
    added = {}
    for key, value in whole.items():
        if key not in of_source and (key == "auto_map" or not (is_complete and _may_differ(key))):
            added[key] = value
    entries = of_source | added
    stated, passed_over = _flattened(entries), set()
    for key, value in _flattened(whole).items():
        if stated.get(key) != value and not _OF_SAVING.search(key):
            passed_over.add(key.partition(".")[0])
    if passed_over:
        findings.assume(
            f"The source's own config is right where the given one differs: in {listing(sorted(passed_over), None)}. "
            f"To change an entry, pass {option('config', {min(passed_over): ...})}."
        )
    if new := [key for key, value in added.items() if value is not None]:
        findings.notice(f"The given config adds {listing(new, None)} to the source's own.")
    return entries


def _may_differ(key: str) -> bool:
    return bool(_OF_SAVING.search(key) or _OF_FINE_TUNING.search(key))


def _flattened(entries: Entries, depth: int = 4) -> Entries:
    """The entries under dotted keys. A nested dict itself stands as its kind of rope scaling, if it has one."""
    flat = {}
    for key, value in entries.items():
        flat[key] = _comparable(value)
        if isinstance(value, dict) and depth:
            flat |= {f"{key}.{inner}": item for inner, item in _flattened(value, depth - 1).items()}
    return flat


def _require_no_contradiction(config: Config, stated: Entries, keys: Iterable[str]) -> None:
    if heads := next((stated[key] for key in _HEADS if key in stated), None):
        stated = dict.fromkeys(_HEADS, heads) | stated
    for key in keys:
        if key in stated and key in config.incidental and _comparable(config[key]) != _comparable(stated[key]):
            raise _contradiction(key, stated[key], config[key])


def _contradiction(key: str, stated: Any, given: Any) -> MismatchError:
    return MismatchError(
        f"has {key}={_shown(stated)} by its own files, and the given config says {_shown(given)}",
        advice="Check that the config is this model's. Then add the value that it was trained with, as in "
        f"{option('config', {key: stated})}.",
    )


def _settle_class(config: Config) -> None:
    """A whole config may name any head of its type, as the published BART's does. The tensors decide."""
    derived_type, given_type = config.derived["model_type"], config["model_type"]
    [class_name] = config.derived["architectures"]
    if given_type != derived_type:
        beginnings = _ALIKE.get(derived_type, {})
        if not isinstance(given_type, str) or given_type not in beginnings:
            raise MismatchError(
                f"is a model of type {derived_type}, and the given config says {_shown(given_type)}",
                advice="Leave that config out. Put its tokenizer and generation_config.json beside the weights.",
            )
        class_name = beginnings[given_type] + class_name.removeprefix(beginnings[derived_type])
    if "architectures" not in config.incidental and config.given.get("architectures", [class_name]) != [class_name]:
        raise _unlike_the_tensors(config, "architectures", [class_name])
    config.given["architectures"] = [class_name]


def _require_shapes_of_the_tensors(config: Config) -> None:
    """transformers builds tensors from these entries too, and the families' own checks of shapes do not read them."""
    derived = config.derived
    if "type_vocab_size" in derived and config["type_vocab_size"] != derived["type_vocab_size"]:
        raise _unlike_the_tensors(config, "type_vocab_size", derived["type_vocab_size"])
    if labels := derived.get("id2label"):
        given_labels = config.entries["id2label"]
        if not isinstance(given_labels, dict) or len(given_labels) != len(labels):
            raise _unlike_the_tensors(config, "id2label", labels)
        if config["num_labels"] not in (None, len(labels)):
            raise _unlike_the_tensors(config, "num_labels", len(labels))
    if type(config["pad_token_id"]) is int and config["pad_token_id"] >= config["vocab_size"]:
        raise _unlike_the_tensors(config, "pad_token_id", derived.get("pad_token_id"))


def _unlike_the_tensors(config: Config, key: str, fitting: Any) -> MismatchError:
    cause = f"has tensors that do not fit {key}={_shown(config[key])} of the given config"
    return MismatchError(cause, advice=f"Add {option('config', {key: fitting})}.")


def _comparable(value: Any) -> Any:
    """Of a rope scaling, the files tell only the kind."""
    if not isinstance(value, dict):
        return value
    kind = value.get("rope_type") or value.get("type")
    return None if kind == "default" else kind


def _shown(value: Any) -> str:
    return json.dumps(value)[:160]
