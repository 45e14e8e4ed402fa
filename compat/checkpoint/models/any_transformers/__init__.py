"""A model that has the names of transformers already, and brings its config. transformers itself says what it needs.

Start at `to_transformers` below. `blueprint.py` asks the process of `builder.py` for the names and shapes,
`comparison.py` compares the checkpoint with them, and `embeddings.py` stores each tie as both releases expect it.
Where transformers cannot answer, only the checks of `sizes.py` are left.
"""

import re

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import MismatchError, MissingError, listing
from compat.checkpoint.models import agreement, carried_files, config_files, config_keys, releases
from compat.checkpoint.models.any_transformers import blueprint, embeddings, sizes
from compat.checkpoint.models.any_transformers.blueprint import Answer, Blueprint
from compat.checkpoint.models.any_transformers.comparison import (
    BlueprintComparison,
    compare,
    ignored_by_transformers,
    stray_prefix,
)
from compat.checkpoint.models.config import Config, GivenConfig
from compat.checkpoint.models.config_files import CONFIG
from compat.checkpoint.models.export import HEAD, Export, exported, misfit
from compat.checkpoint.models.llama import names as llama_names
from compat.checkpoint.models.llama import tokenizer as llama_tokenizer
from compat.checkpoint.models.llama import translation as llama
from compat.checkpoint.options import option
from compat.checkpoint.transforms import naming, ties

# Buffers that the releases of fairscale's time saved, and that later ones compute.
_OLD_BUFFERS = re.compile(
    r"(^|\.)((attn|attention|crossattention)\.(masked_)?bias|embeddings\.position_ids|rotary_emb\.inv_freq"
    r"|embed_positions\.(weights|_float_tensor)|(en|de)coder\.version)$"
)
# Names as one release wrote them, and as both read them.
_RESPELLED = {r"(.+LayerNorm)\.gamma$": r"\1.weight", r"(.+LayerNorm)\.beta$": r"\1.bias"}


def to_transformers(checkpoint: Checkpoint, given: GivenConfig) -> Export:
    config = _config_of(checkpoint, given)
    code, absent_code = carried_files.own_code(checkpoint, config)
    answer = _answer_for(checkpoint, config, has_own_code=bool(code) and config["auto_map"] is not None)
    if absent_code and answer.unknown is not None:
        advice = "Put the model's code beside the config."
        raise MissingError(f"lacks {listing(absent_code)}, which its config names, and {answer.unknown}", advice=advice)
    if answer.unknown is None:
        checkpoint, rows = _checked(checkpoint, config, answer)
        keys = [*answer.settings, *(config_keys.OF_ROTARY_MODELS if _is_rotary(answer) else ())]
    else:
        sizes.require_stated_sizes(checkpoint, config)
        checkpoint.findings.unchecked(f"The names of the tensors were not checked, because {answer.unknown}.")
        checkpoint, rows, keys = embeddings.by_the_names(checkpoint, config), config["vocab_size"], None
    rows = rows if type(rows) is int else None
    if not code and rows is not None and llama_tokenizer.is_only_metas_file(checkpoint, config):
        tokenizer = llama_tokenizer.rewritten(checkpoint, config, rows)
    else:
        tokenizer = carried_files.tokenizer(checkpoint, config, rows, has_own_code=bool(code))
    return exported(checkpoint, config, tokenizer | carried_files.others(checkpoint, config, rows) | code, keys)


def _config_of(checkpoint: Checkpoint, given: GivenConfig) -> Config:
    """The config beside the weights under the user's entries.

    A whole config that is given has to agree with it. It then comes after the source's own, and replaces a base's.
    """
    origin, findings = checkpoint.origin, checkpoint.findings
    config, path = Config(given, findings), origin.side_files.get(CONFIG)
    if path is not None and not given.incidental:
        config.derive(**releases.for_both(config_files.read_object(config_files.taken(origin, path))))
    elif path is not None:
        saved = releases.for_both(config_files.config_beside(checkpoint))
        agreement.require_like_its_own(config, saved)
        if "model_type" in saved and CONFIG not in origin.borrowed:
            config_files.taken(origin, path)
            config = Config(given.only(given.keys() - given.incidental), findings)
            config.derive(**agreement.own_before_given(saved, given, findings))
    farther = [] if path is not None else [file for file in origin.ignored if file.name == CONFIG]
    if not isinstance(config["model_type"], str):
        example = str(farther[0].parent) if farther else CONFIG
        raise MissingError(
            f"is of no family that is translated here, and has no {CONFIG} with a model_type beside it",
            advice=f"If it is a model of transformers, pass {option('config', example)}. To take off a prefix, "
            f"pass {option('rename')}.",
        )
    if farther:
        findings.assume(
            f"{farther[0]} is not beside the weights, and is taken for another model's. If it is this one's, pass "
            f"{option('config', str(farther[0].parent))}, which also brings the tokenizer there."
        )
    return config


def _is_rotary(answer: Answer) -> bool:
    return not config_keys.OF_ROTARY_MODELS.isdisjoint(answer.settings)


def _class_of(config: Config) -> str | None:
    classes = config.entries.get("architectures")
    return classes[0] if isinstance(classes, list) and classes and isinstance(classes[0], str) else None


def _answer_for(checkpoint: Checkpoint, config: Config, has_own_code: bool) -> Answer:
    """The names and shapes that this config calls for, or the reason why nobody can tell."""
    if has_own_code:
        return Answer(unknown="the model has code of its own, which is never run here")
    if config["quantization_config"]:
        return Answer(unknown="its weights are quantised")
    if config["model_type"] == "llama" and _is_causal_llama(checkpoint, _class_of(config)):
        return _of_llama(checkpoint, config)
    sizes.complete_depth(checkpoint, config)
    return blueprint.ask(config.entries, _class_of(config))


def _is_causal_llama(checkpoint: Checkpoint, class_name: str | None) -> bool:
    if class_name == "LlamaForCausalLM":
        return llama_names.LAST_NORM in checkpoint.weights
    return class_name in (None, "LLaMAForCausalLM") and HEAD in checkpoint.weights  # as the first converters wrote it


def _of_llama(checkpoint: Checkpoint, config: Config) -> Answer:
    """The answer for a LlamaForCausalLM. Its tensors are known here, so it needs no transformers."""
    complete = llama.config_of_transformers(checkpoint, config.entries)
    tied = [[llama_names.EMBEDDING, HEAD]] if complete["tie_word_embeddings"] else []
    shapes = llama_names.shapes_of(complete)
    known = Blueprint(shapes=shapes, ties=tied, embedding=llama_names.EMBEDDING, head=HEAD)
    return Answer(known, settings=dict.fromkeys([*llama.CONFIG_KEYS, *llama.DERIVED_KEYS]))


def _checked(checkpoint: Checkpoint, config: Config, answer: Answer) -> tuple[Checkpoint, int | None]:
    """The tensors as `from_pretrained` takes them, and the rows of the embedding."""
    checkpoint = _respelled(checkpoint, config)
    comparison = _best_class(checkpoint, config, answer)
    if comparison.lacking and config["tie_word_embeddings"] is False:
        checkpoint = embeddings.with_omitted_copies(checkpoint, config, _class_of(config))
        comparison = compare(checkpoint.shapes, comparison.blueprint)
    buffers = _computed_buffers(comparison)
    tolerated = buffers | ignored_by_transformers(comparison)
    if not comparison.problems(comparison.unexplained) and (left := set(comparison.unexplained) - tolerated):
        tolerated |= _of_other_heads(checkpoint, config, answer, left)
    if problems := comparison.problems(tolerated):
        raise _misfit(checkpoint, config, answer, comparison, problems)
    if comparison.blueprint.shapes_in_files.keys() - comparison.expected.keys():
        checkpoint.findings.notice("The tensors have the names of transformers 5, so 4.57 may not find them.")
    for text in releases.doubts_about_4(config.entries, checkpoint.weights):
        checkpoint.findings.notice(f"Run this model on transformers 5. {text}")
    checkpoint = naming.without(checkpoint, buffers, "the model computes it for itself")
    embedding = comparison.blueprint.shapes.get(comparison.blueprint.embedding or "", (None, None))
    return embeddings.by_the_blueprint(checkpoint, config, comparison), embedding[0] if len(embedding) == 2 else None


def _computed_buffers(comparison: BlueprintComparison) -> set[str]:
    """The unexplained tensors that are buffers which the model computes, and which older releases saved."""
    computed = set(comparison.blueprint.computed)
    computed |= {f"{comparison.blueprint.prefix}.{name}" for name in computed}
    buffers = set()
    for name in comparison.unexplained:
        if _OLD_BUFFERS.search(name) or name in computed or comparison.added_prefix + name in computed:
            buffers.add(name)
    return buffers


def _respelled(checkpoint: Checkpoint, config: Config) -> Checkpoint:
    """Where the releases differ in a name, give the checkpoint the one that both read."""
    rules = _RESPELLED | ({r"lm_head\.": "embed_out."} if config["model_type"] == "gpt_neox" else {})
    checkpoint = naming.renamed(checkpoint, lambda name: naming.new_name(name, rules))
    has_head = "shared.weight" in checkpoint.weights and "ConditionalGeneration" in str(_class_of(config))
    if has_head and config["tie_word_embeddings"] is False and releases.ties_every_t5(config.entries):
        checkpoint = ties.with_alias(checkpoint, HEAD, "shared.weight")
    return checkpoint


def _with_class(checkpoint: Checkpoint, config: Config, name: str) -> BlueprintComparison | None:
    """The comparison with another class of transformers. None if that cannot be built from this config."""
    try:
        of_class = blueprint.ask(config.entries | {"architectures": [name]}, name).blueprint
    except MismatchError:
        return None  # some heads need settings of their own
    return None if of_class is None else compare(checkpoint.shapes, of_class)


def _best_class(checkpoint: Checkpoint, config: Config, answer: Answer) -> BlueprintComparison:
    """The comparison with the class that the config names. Where it names none, with the one that fits best."""
    if answer.blueprint is not None:
        return compare(checkpoint.shapes, answer.blueprint)
    tried: dict[str, BlueprintComparison] = {}
    for name in answer.classes:
        if (comparison := _with_class(checkpoint, config, name)) is not None:
            tried[name] = comparison
            if not comparison.problems():
                break
    if not tried:
        advice = (
            f"Check that the config is this model's, and name its class in {option('config', {'architectures': ...})}."
        )
        raise MismatchError("has a config from which transformers builds no model", advice=advice)
    best = min(tried, key=lambda name: tried[name].distance)
    checkpoint.findings.assume(f"The model is a {best}, since its config names no class of transformers.")
    config.given.pop("architectures", None)
    config.derive(architectures=[best])
    return tried[best]


def _of_other_heads(checkpoint: Checkpoint, config: Config, answer: Answer, names: set[str]) -> set[str]:
    """Those of the names that another class of this config has, as a published BERT has the heads of two."""
    explained: set[str] = set()
    for name in answer.classes:
        comparison = _with_class(checkpoint, config, name) if names - explained else None
        if comparison is not None and not comparison.misshapen:
            explained |= names.intersection(comparison.held.values())
    if explained == names:
        checkpoint.findings.notice(
            f"{_class_of(config)} does not use {listing(sorted(names))}. Other classes load them."
        )
    return explained


def _misfit(
    checkpoint: Checkpoint, config: Config, answer: Answer, comparison: BlueprintComparison, problems: list[str]
) -> MismatchError:
    """The refusal of tensors that do not fit, with advice if another prefix or another class would mend it."""
    error = misfit(f"a {_class_of(config) or config['model_type']}", problems)
    if (prefix := stray_prefix(comparison)) is not None:
        error.advice = f"Take off the prefix with {option('rename', {prefix: ''})}."
    elif comparison.unexplained and comparison.lacking:
        for name in answer.classes:
            if (other := _with_class(checkpoint, config, name)) is not None and not other.problems():
                error.advice = f"It fits another class: pass {option('config', {'architectures': [name]})}."
                break
    elif comparison.unexplained and (classes := _classes_with(checkpoint, config, answer, comparison.unexplained)):
        entries = {"architectures": classes[:1], "num_labels": ...}
        error.advice = f"It has the head of {' or '.join(classes)}: pass {option('config', entries)}."
    return error


def _classes_with(checkpoint: Checkpoint, config: Config, answer: Answer, names: list[str]) -> list[str]:
    """The classes of this config that have tensors of all these names, whatever their shapes."""
    classes = []
    for name in answer.classes:
        comparison = _with_class(checkpoint, config, name)
        if comparison is not None and set(names) <= set(comparison.held.values()):
            classes.append(name)
    return classes
