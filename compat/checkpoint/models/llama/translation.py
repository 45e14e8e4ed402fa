"""Llama from Meta's form to that of transformers, and back."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import replace

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import MismatchError, UnsupportedError
from compat.checkpoint.layouts.splits import Rule, Split
from compat.checkpoint.models import config_files, config_keys, releases
from compat.checkpoint.models.config import Config, Entries, GivenConfig, unsupported
from compat.checkpoint.models.export import HEAD, Export, require_shapes, rows_of, tie_head, translated
from compat.checkpoint.models.llama import frequencies, names, params, tokenizer
from compat.checkpoint.options import option
from compat.checkpoint.transforms import heads, naming, ties

_MODEL = "a Llama"
_COMPUTED = "the model computes it for itself"
_META_EMBEDDING = "tok_embeddings.weight"
DERIVED_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size", "max_position_embeddings"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
    *("hidden_act", "rms_norm_eps", "attention_bias", "mlp_bias"),
)
CONFIG_KEYS = (*config_keys.OF_ROTARY_MODELS, "attention_dropout", "pretraining_tp")  # besides those that are derived


def to_transformers(checkpoint: Checkpoint, given: GivenConfig) -> Export:
    saved, config = params.params_and_config(checkpoint, given, params.KNOWN)
    if config["tie_word_embeddings"] and _META_EMBEDDING in checkpoint.weights:
        checkpoint = ties.with_alias(checkpoint, "output.weight", _META_EMBEDDING)
    _derive_architecture(config, checkpoint, saved)
    params.refuse_unknown(config, saved, params.KNOWN, "Llama")
    params.derive_positions(config, checkpoint, saved)
    return finished(checkpoint, config, [*params.KNOWN, *(saved or ())])


def _derive_architecture(config: Config, checkpoint: Checkpoint, saved: Entries | None) -> None:
    """Fill in the architecture. Beside a tiktoken file, an unstated theta is that of Llama 3's code."""
    is_unstated = saved is not None and "rope_theta" not in saved and not config.is_given("rope_theta")
    tokenizer_file = tokenizer.find(checkpoint, rows_of(checkpoint, _META_EMBEDDING) or 0) if is_unstated else None
    if tokenizer_file is None or not tokenizer_file.is_tiktoken:
        return params.derive_architecture(config, checkpoint, saved)
    params.derive_architecture(config, checkpoint, saved, params.LLAMA_3_THETA)
    config.assume("rope_theta", config["rope_theta"], "as in the code of Llama 3")


def finished(checkpoint: Checkpoint, config: Config, keys_of_params: Iterable[str]) -> Export:
    """Check and translate the tensors of a model with Llama's names, whose config is complete."""
    checkpoint = naming.without(checkpoint, set(filter(frequencies.is_saved_table, checkpoint.weights)), _COMPUTED)
    require_shapes(checkpoint, names.shapes_of(config), _MODEL, names.to_transformers)
    checkpoint = _without_repeated_heads(checkpoint, config)
    checkpoint = heads.pairs_to_halves(checkpoint, names.is_rotated, config["head_dim"])
    checkpoint = tie_head(naming.renamed(checkpoint, names.to_transformers), config, names.EMBEDDING)
    return translated(
        checkpoint, config, tokenizer.for_transformers(checkpoint, config), [*CONFIG_KEYS, *keys_of_params]
    )


def _without_repeated_heads(checkpoint: Checkpoint, config: Config) -> Checkpoint:
    """Undo the copies of key and value heads that a cut into more parts than heads makes, as in 405B's 16 parts."""
    count = config["num_key_value_heads"]
    if count != checkpoint.origin.parts or config.is_given("num_key_value_heads"):
        return checkpoint
    for times in range(count, 1, -1):
        if count % times == 0 and heads.are_heads_repeated(
            checkpoint, names.is_key_or_value, config["head_dim"], times
        ):
            checkpoint.findings.notice(
                f"Each key and value head is in {times} parts, with the same bits, and counts once."
            )
            config.derive(num_key_value_heads=count // times)
            return heads.drop_repeated_heads(checkpoint, names.is_key_or_value, config["head_dim"], times)
    return checkpoint


def config_of_transformers(checkpoint: Checkpoint, entries: Entries) -> Config:
    """A LlamaConfig, with the defaults that transformers has for what its file leaves out."""
    config = Config(GivenConfig(), checkpoint.findings)
    stated = {key: value for key, value in releases.for_both(entries).items() if value is not None}
    config.derive(**({"rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": False} | stated))
    count = config.size("num_attention_heads")
    config.derive(**({"num_key_value_heads": count, "head_dim": config.size("hidden_size") // count} | stated))
    return config


def _as_transformers_has_it(checkpoint: Checkpoint, config: Config) -> Checkpoint:
    """Check a Llama that has the names of transformers. The result has its output projection, also if that is tied."""
    computed = {name for name in checkpoint.weights if name.endswith("rotary_emb.inv_freq")}
    checkpoint = naming.without(checkpoint, computed, _COMPUTED)
    for name, alias in itertools.permutations((names.EMBEDDING, HEAD)):
        if config["tie_word_embeddings"] and name in checkpoint.weights:
            checkpoint = ties.with_alias(checkpoint, alias, name)
    require_shapes(checkpoint, names.shapes_of(config), _MODEL)
    return checkpoint


def to_meta(checkpoint: Checkpoint, given: GivenConfig, parts: int) -> Export:
    """The whole model that is cut into `parts`, with its params.json as the config."""
    embedding = names.EMBEDDING if names.EMBEDDING in checkpoint.weights else _META_EMBEDDING
    if embedding == names.EMBEDDING:
        checkpoint, config, entries = _from_transformers(checkpoint, given)
    elif _META_EMBEDDING in checkpoint.weights:
        checkpoint, config, entries = _from_meta(checkpoint, given)
    else:
        advice = (
            f"For another model, pass {option('keep_layout')} with {option('parts')}. To take off a prefix, pass "
            f"{option('rename')}."
        )
        raise UnsupportedError(f"is no Llama: it has neither {_META_EMBEDDING} nor {names.EMBEDDING}", advice=advice)
    params.switch(entries, "use_scaled_rope")
    saved = params.read_params(checkpoint) or {}
    checkpoint = _with_heads_for(parts, checkpoint, config, entries)
    is_plain = entries["rope_theta"] == params.LLAMA_2_THETA and not entries.get("use_scaled_rope")
    if is_plain and not _is_for_llama_3(checkpoint, entries):
        del entries["rope_theta"]  # the code of Llama 1 and 2 rejects the key, and that of Llama 3 has another default
    if "model_parallel_size" in entries:
        entries["model_parallel_size"] = parts
    if parts > 1:
        splits = _embedding_rule(checkpoint, entries, embedding) | checkpoint.origin.splits
        checkpoint = replace(checkpoint, origin=replace(checkpoint.origin, splits=splits))
    files = tokenizer.for_meta(checkpoint, config["vocab_size"])
    return Export(replace(checkpoint, extra={}), entries, files, dict.fromkeys(params.KNOWN) | saved)


def _with_heads_for(parts: int, checkpoint: Checkpoint, config: Config, entries: Entries) -> Checkpoint:
    """Repeat the key and value heads until every part gets whole ones, and put their number into `entries`."""
    count, shared = config["num_attention_heads"], config["num_key_value_heads"]

    def cuts_no_head(number: int) -> bool:
        return count % number == 0 and (number >= shared or shared % number == 0)

    if not cuts_no_head(parts):
        fitting = filter(cuts_no_head, range(1, count + 1))
        raise MismatchError(
            f"has {count} heads, with {shared} for keys and values, so {parts} parts would cut inside a head",
            advice=f"Pass one of these to {option('parts')}: {', '.join(map(str, fitting))}.",
        )
    if (times := math.lcm(parts, shared) // shared) > 1:
        checkpoint.findings.notice(f"There are more parts than key and value heads, so each is there {times} times.")
        checkpoint = heads.repeat_heads(checkpoint, names.is_key_or_value, config["head_dim"], times)
    if shared * times != (entries.get("n_kv_heads") or count):
        entries["n_kv_heads"] = shared * times
    return checkpoint


def _from_meta(checkpoint: Checkpoint, given: GivenConfig) -> tuple[Checkpoint, Config, Entries]:
    """Check a Llama that has Meta's names. Returns it with its config, and the entries of its params.json."""
    saved = params.read_params(checkpoint)
    if saved is None and "n_heads" not in given:
        raise MismatchError(
            f"has no {config_files.PARAMS}, which says how many heads there are", advice=params.ask_for_params()
        )
    if "architectures" in given.incidental:
        cause = f"has Meta's names, so it needs a {config_files.PARAMS} and no config of transformers"
        raise MismatchError(cause, advice="Leave that config out.")
    entries, config = {**(saved or {}), **given}, Config(given.only(()), checkpoint.findings)
    for key in given.keys() - params.KNOWN:
        if given[key] is None:  # the user says that it changes nothing, and Meta's code rejects what it does not know
            del entries[key]
    is_mistral = {"head_dim", "hidden_dim"} <= entries.keys()
    if is_mistral and "rope_theta" not in entries:  # its code has another default
        config.require("rope_theta", None, "rope_theta")
    _derive_architecture(config, checkpoint, entries)
    params.refuse_unknown(config, entries, params.KNOWN, "Meta's code")
    entries.setdefault("rope_theta", config["rope_theta"])
    weights = {name: tensor for name, tensor in checkpoint.weights.items() if not frequencies.is_saved_table(name)}
    require_shapes(replace(checkpoint, weights=weights), names.shapes_of(config), _MODEL, names.to_transformers)
    params.require_fitting(given, entries, config)
    return _without_repeated_heads(checkpoint, config), config, params.with_the_tensors_sizes(entries, config)


def _from_transformers(checkpoint: Checkpoint, given: GivenConfig) -> tuple[Checkpoint, Config, Entries]:
    """Translate a Llama to Meta's names. Returns it with its config, and the entries of its params.json.

    The user's entries are for params.json, or are the source's config where that is not beside it.
    """
    path = checkpoint.origin.side_files.get("config.json")
    if "model_type" in given:
        stated: Entries = given
        given = given.only(given.typed & params.KNOWN - {"rope_theta"})
    elif path is not None:
        stated = config_files.read_object(config_files.taken(checkpoint.origin, path))
    else:
        advice = f"Put it beside the weights, or pass that file to {option('config')}."
        raise MismatchError("has no config.json, which says how many heads there are", advice=advice)
    if stated.get("model_type") != "llama":
        raise unsupported("model_type", stated.get("model_type"), "Meta's code")
    config = config_of_transformers(checkpoint, stated)
    entries = params.params_for(config, given) | given
    checkpoint = _as_transformers_has_it(checkpoint, config)
    if config["tie_word_embeddings"] and not ties.are_equal(checkpoint, (names.EMBEDDING, HEAD)):
        checkpoint.findings.notice(f"config.json ties {HEAD} to the embedding, and its values differ. Both are kept.")
    checkpoint = heads.halves_to_pairs(naming.renamed(checkpoint, names.to_meta), names.is_rotated, config["head_dim"])
    params.require_fitting(given, entries, config)
    return checkpoint, config, entries


def rules_for_whole(checkpoint: Checkpoint) -> dict[str, Rule]:
    return _embedding_rule(checkpoint, params.read_params(checkpoint) or {})


def _embedding_rule(checkpoint: Checkpoint, entries: Entries, in_source: str = _META_EMBEDDING) -> dict[str, Rule]:
    """The embedding's split where the source shows none: that of the model's generation."""
    if _META_EMBEDDING in checkpoint.origin.splits or _META_EMBEDDING not in checkpoint.weights:
        return {}
    dim = 0 if _is_for_llama_3(checkpoint, entries) else 1
    checkpoint.findings.assume(
        f"The embedding is split on dim {dim}, as the code of {'Llama 1 and 2' if dim else 'Llama 3'} expects. For the "
        f'other code, put {{"{in_source}": {1 - dim}}} into a file, and pass {option("tensor_parallel", "PLAN.json")}.'
    )
    return {_META_EMBEDDING: Split(dim)}


def _is_for_llama_3(checkpoint: Checkpoint, entries: Entries) -> bool:
    """Whether the code of Llama 3 runs this model. Its tokenizer shows that, or else its rotary settings."""
    tokenizer_file = tokenizer.find(checkpoint, checkpoint.weights[_META_EMBEDDING].shape[0])
    if tokenizer_file is not None:
        return tokenizer_file.is_tiktoken
    is_old = params.is_before_llama_3(entries.get("rope_theta", params.LLAMA_2_THETA), entries.get("use_scaled_rope"))
    return not is_old or tokenizer.as_tiktoken(checkpoint) is not None


def head_counts(checkpoint: Checkpoint) -> list[int]:
    saved = params.read_params(checkpoint) or {}
    return [saved[key] for key in ("n_heads", "n_kv_heads") if type(saved.get(key)) is int]
