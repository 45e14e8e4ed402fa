"""Store the token embedding as both releases of transformers expect it: once if tied, and else under each name."""

import re

from compat.checkpoint.contents.checkpoint import Checkpoint
from compat.checkpoint.errors import MismatchError, UnsupportedError
from compat.checkpoint.models import releases
from compat.checkpoint.models.any_transformers.blueprint import ask
from compat.checkpoint.models.any_transformers.comparison import BlueprintComparison
from compat.checkpoint.models.config import Config
from compat.checkpoint.options import option
from compat.checkpoint.transforms import ties

_COPY = re.compile(r"embed|wte|shared|lm_head|decoder\.weight$|proj_out|vocab_projector")
_INPUT = re.compile(r"embed_tokens|embed_in|embeddings|wte")
# In these, tie_word_embeddings also decides whether the decoder's output is scaled.
_SCALING_IF_TIED = ("t5", "mt5", "umt5", "longt5", "switch_transformers")


def by_the_blueprint(checkpoint: Checkpoint, config: Config, comparison: BlueprintComparison) -> Checkpoint:
    """Store each tie of the blueprint. The checkpoint has at least one name of every one."""
    blueprint, is_untied = comparison.blueprint, config["tie_word_embeddings"] is False
    for tie in blueprint.ties:
        group = sorted(tie, key=lambda name: name == blueprint.head)  # 4.57 finds no embedding under the head's name
        held = [comparison.held[name] for name in group if name in comparison.held]
        if not held:
            continue  # its files have other names
        # A name as this checkpoint would spell it, for those that it lacks.
        names = [comparison.held.get(name, name.removeprefix(comparison.added_prefix)) for name in group]
        head = comparison.held.get(blueprint.head or "", blueprint.head)
        if blueprint.embedding not in group:
            _require_equal(checkpoint, held)
            for name in names if is_untied else names[:1]:  # transformers 5 unties a head's bias with its weight
                checkpoint = ties.with_alias(checkpoint, name, held[0])
        elif is_untied:
            checkpoint = _apart(checkpoint, config, names, head)
        else:
            checkpoint = ties.with_alias(checkpoint, names[0], held[0])
            checkpoint = _tied(checkpoint, config, list(dict.fromkeys([names[0], *held])))
    return checkpoint


def with_omitted_copies(checkpoint: Checkpoint, config: Config, class_name: str | None) -> Checkpoint:
    """Add the tied names that an untied model of transformers 4 saves only once. 5 wants each of them."""
    if releases.is_from_5(config.entries) and "tie_word_embeddings" not in config.typed:
        return checkpoint
    tied = ask(config.entries | {"tie_word_embeddings": True}, class_name).blueprint
    if tied is None:
        return checkpoint
    for group in tied.ties:
        names = [name for name in group if name != tied.head]
        saved_name = next((name for name in names if name in checkpoint.weights), None)
        if saved_name is not None:
            for name in names:
                checkpoint = ties.with_alias(checkpoint, name, saved_name)
    return checkpoint


def by_the_names(checkpoint: Checkpoint, config: Config) -> Checkpoint:
    """Store the tie once without a blueprint. It is among the matrices that have a row for each token."""
    shapes = checkpoint.shapes
    matrices = [name for name, shape in shapes.items() if len(shape) == 2 and shape[0] == config["vocab_size"]]
    copies = [name for name in matrices if _COPY.search(name) and not re.search("position|token_type", name)]
    if config["share_encoder_decoder_embeddings"] is False:  # Marian
        copies = [name for name in copies if ".encoder." not in name]
    copies.sort(key=lambda name: ("shared" not in name, not _INPUT.search(name)))
    copies = [name for name in copies if shapes[name] == shapes[copies[0]]]
    if config["tie_word_embeddings"] is False or len(copies) < 2:
        return checkpoint
    return _tied(checkpoint, config, copies)


def _tied(checkpoint: Checkpoint, config: Config, copies: list[str]) -> Checkpoint:
    """Keep the first of the copies, if they are equal. Training may have parted them, as FSDP does across wrappers."""
    if ties.are_equal(checkpoint, copies):
        if len(copies) > 1:
            config.derive(tie_word_embeddings=True)
        return ties.only_once(checkpoint, copies[1:])
    cause = f"has different values in {' and '.join(copies)}, and its config ties them"
    if config["model_type"] in _SCALING_IF_TIED:
        raise UnsupportedError(
            cause,
            advice="Untying them would also end the scaling of this model's logits. Convert to safetensors, and load "
            "that into a model whose head you have replaced.",
        )
    if config["tie_word_embeddings"] or config["is_encoder_decoder"]:
        raise MismatchError(cause, advice=f"Pass {option('config', {'tie_word_embeddings': False})}.")
    checkpoint.findings.notice(f"{' and '.join(copies)} differ, so the config now says that they are not tied.")
    config.derive(tie_word_embeddings=False)
    return checkpoint


def _apart(checkpoint: Checkpoint, config: Config, names: list[str], head: str | None) -> Checkpoint:
    """Store the embedding of an untied model under each name, since only one release may tie them anyway."""
    inputs = [name for name in names if name != head]
    held = [name for name in inputs if name in checkpoint.weights] or [str(head)]
    _require_equal(checkpoint, held)
    is_always_shared = config["model_type"] in _SCALING_IF_TIED
    wanted = inputs[:1] if is_always_shared else list(inputs)
    if head is not None and head in names:
        wanted.append(head)
    for name in wanted:
        checkpoint = ties.with_alias(checkpoint, name, held[0])
    return ties.only_once(checkpoint, inputs[1:]) if is_always_shared else checkpoint


def _require_equal(checkpoint: Checkpoint, names: list[str]) -> None:
    if not ties.are_equal(checkpoint, names):
        cause = f"has different values in {' and '.join(names)}, which are one parameter in transformers"
        raise MismatchError(cause, advice="Convert to safetensors, and run the model with its own code.")
