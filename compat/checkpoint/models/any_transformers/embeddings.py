"""transformers restores the ties of the token embedding, and knows no others. Those keep all their names."""

import re

from compat.checkpoint.contents import Checkpoint
from compat.checkpoint.errors import MismatchError
from compat.checkpoint.models import releases
from compat.checkpoint.models.any_transformers.outlines import Outline
from compat.checkpoint.models.any_transformers.structure import outline_for, prefix_in
from compat.checkpoint.models.config import Config
from compat.checkpoint.models.export import HEAD, misfit
from compat.checkpoint.options import option
from compat.checkpoint.transforms import naming, ties

_COPY = re.compile(r"embed|wte|shared|lm_head|decoder\.weight$|proj_out|vocab_projector")
_INPUT = re.compile(r"embed_tokens|embed_in|embeddings|wte")
_WITH_AN_OUTPUT_PROJECTION = re.compile(r"LMHead|CausalLM|MaskedLM|ConditionalGeneration")
_ALWAYS_SHARING = ("t5", "mt5")  # their encoder and decoder have one embedding, whatever the config says


def each_once(checkpoint: Checkpoint, config: Config) -> Checkpoint:
    if (outline := outline_for(config)) is not None:
        checkpoint = _complete(checkpoint, config, outline)
    copies = _copies(checkpoint, config)
    if config["tie_word_embeddings"] is False:
        copies = [name for name in copies if name != HEAD] if config["model_type"] in _ALWAYS_SHARING else []
        return ties.only_once(checkpoint, copies[1:]) if copies and ties.are_equal(checkpoint, copies) else checkpoint
    if len(copies) < 2:
        return checkpoint
    if ties.are_equal(checkpoint, copies):
        config.derive(tie_word_embeddings=True)
        return ties.only_once(checkpoint, copies[1:])
    if config["tie_word_embeddings"] or config["is_encoder_decoder"]:
        cause = f"has different values in {' and '.join(copies)}, and its config ties them"
        raise MismatchError(cause, advice=f"Pass {option('config', {'tie_word_embeddings': False})}.")
    if outline is None or outline.is_tied:
        checkpoint.findings.notice(f"{' and '.join(copies)} differ, so the config now says that they are not tied.")
    config.derive(tie_word_embeddings=False)
    return checkpoint


def _copies(checkpoint: Checkpoint, config: Config) -> list[str]:
    """The matrices that a tie makes one, with the name first under which transformers stores it."""
    shapes = checkpoint.shapes
    matrices = [name for name, shape in shapes.items() if len(shape) == 2 and shape[0] == config["vocab_size"]]
    copies = [name for name in matrices if _COPY.search(name) and not re.search("position|token_type", name)]
    if config["share_encoder_decoder_embeddings"] is False:  # Marian
        copies = [name for name in copies if ".encoder." not in name]
    copies.sort(key=lambda name: ("shared" not in name, not _INPUT.search(name)))
    return [name for name in copies if shapes[name] == shapes[copies[0]]]


def _complete(checkpoint: Checkpoint, config: Config, outline: Outline) -> Checkpoint:
    """Give the embedding the names that transformers looks for. A file may have a tie under any one of them."""
    names, head = checkpoint.weights, f"{outline.head}.weight"
    if outline.head == "embed_out" and HEAD in names:  # transformers 5 renames it on loading, and 4.57 does not
        return _complete(naming.renamed(checkpoint, lambda name: head if name == HEAD else name), config, outline)
    inputs = [f"{prefix_in(checkpoint, outline)}{module}.weight" for module in outline.embeddings.split()]
    is_tied = outline.is_tied if config["tie_word_embeddings"] is None else config["tie_word_embeddings"]
    held = [name for name in (*inputs, *([head] if is_tied else [])) if name in names]
    model, classes = f"a model of type {config['model_type']}", str(config["architectures"])
    if not held:
        raise misfit(model, [f"it lacks {inputs[0]}"])
    is_decoder_alone = len(inputs) > 1 and "ForCausalLM" in classes
    checkpoint = ties.with_alias(checkpoint, inputs[-1 if is_decoder_alone else 0], held[0])
    if not is_tied and head not in names and _WITH_AN_OUTPUT_PROJECTION.search(classes):
        if config["model_type"] in _ALWAYS_SHARING and releases.is_from_5(config.entries):  # which ties every T5
            return ties.with_alias(checkpoint, head, held[0])
        if not any(name.startswith(("score.", "classifi", "qa_outputs.")) for name in names):
            raise misfit(model, [f"it lacks {head}, which the config does not tie to the embedding"])
    return checkpoint
